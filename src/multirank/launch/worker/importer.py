"""What torchrun starts for a warm job. It imports once, and forks a parent for each of its ranks.

So a call on more ranks than before costs a few forks, and no import. There are two
importers, so that the usual two ranks differ in their hash seeds, as those of a real job do.
"""

from __future__ import annotations

import os

from multirank.launch import channel, protocol
from multirank.launch.protocol import JobFolder, Order
from multirank.launch.worker import processes


def become_a_parent(folder: JobFolder) -> None:
    """Returns only in the forks, each with the variables of its rank."""
    first, importers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    orders = channel.Reader[Order](folder.orders, Order)
    torchrun, width, status = os.getppid(), importers, 0
    ranks: dict[int, int] = {}
    unforked = first
    while not status and os.getppid() == torchrun and folder.spec.exists():
        width = max([width, *(order.nproc for order in orders.read())])
        for rank in range(unforked, width, importers):
            if (pid := os.fork()) == 0:
                os.environ.update(dict.fromkeys(protocol.OF_ONE_RANK, str(rank)))
                processes.adopt_orphans()
                return
            ranks[pid], unforked = rank, rank + importers
        channel.wait([])
        status = _first_death(folder, ranks)
    processes.kill_descendants()
    os._exit(bool(status))


def _first_death(folder: JobFolder, ranks: dict[int, int]) -> int:
    """Its status, or 0. A parent that was told to quit has that too, and leaves `ranks`."""
    for pid in list(ranks):
        ended, how = os.waitpid(pid, os.WNOHANG)
        if ended:
            rank, status = ranks.pop(pid), os.waitstatus_to_exitcode(how)
            if status:
                channel.tell(folder, rank, protocol.Died(status))
                return status
    return 0
