"""The machine's pool of GPUs, shared by every pytest process of this user."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from multirank.base.errors import LaunchError

_PAUSE = 0.02


def default_folder() -> Path:
    # Not under TMPDIR, which differs between the jobs that share a machine's GPUs.
    return Path(os.environ.get("MULTIRANK_GPU_POOL") or f"/tmp/multirank-gpus-{os.getuid()}")


@contextlib.contextmanager
def lease(gpus: Sequence[str], count: int, folder: Path) -> Iterator[list[str]]:
    """Waits for `count` of `gpus`, and holds them. The system releases them if the holder dies.

    Waiters queue, and only the first in line gathers GPUs. So no two can each hold half of what
    the other needs, and narrow tests cannot keep overtaking a wide one.
    """
    if count > len(gpus):
        raise LaunchError(f"{count} GPUs are needed, and {len(gpus)} are visible")
    _make_private(folder)
    held: set[str] = set()
    with contextlib.ExitStack() as locks:
        with _first_in_line(folder, {_key(gpu) for gpu in gpus}):
            while True:
                for gpu in gpus:
                    if len(held) < count and gpu not in held:
                        with contextlib.suppress(Timeout):
                            locks.enter_context(FileLock(folder / f"gpu-{_key(gpu)}", timeout=0))
                            held.add(gpu)
                if len(held) == count:
                    break
                time.sleep(_PAUSE)
        yield [gpu for gpu in gpus if gpu in held]


def _key(gpu: str) -> str:
    return hashlib.sha256(gpu.encode()).hexdigest()[:16]


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise LaunchError(f"{folder} is not your own folder: set MULTIRANK_GPU_POOL to one that is")


@contextlib.contextmanager
def _first_in_line(folder: Path, wanted: set[str]) -> Iterator[None]:
    """Waits for those who came earlier and want any of the same GPUs."""
    name = os.urandom(8).hex()
    draft = folder / f"draft-{name}"
    draft.write_text(" ".join(wanted))
    # Locked before it has a ticket's name, so that nobody takes it for a dead waiter's.
    with FileLock(folder / f"waiter-{name}"):
        ticket = draft.rename(folder / f"ticket-{time.monotonic_ns():020}-{name}")
        try:
            earlier = [other for other in folder.glob("ticket-*") if other.name < ticket.name]
            while earlier := [other for other in earlier if _competes(other, wanted)]:
                time.sleep(_PAUSE)
            yield
        finally:
            _discard(ticket)


def _competes(ticket: Path, wanted: set[str]) -> bool:
    try:
        theirs = set(ticket.read_text().split())
        with FileLock(_waiter_of(ticket), timeout=0):  # its owner has died
            _discard(ticket)
    except Timeout:
        return bool(theirs & wanted)
    except FileNotFoundError:
        pass
    return False


def _waiter_of(ticket: Path) -> Path:
    return ticket.with_name(f"waiter-{ticket.name.rpartition('-')[2]}")


def _discard(ticket: Path) -> None:
    ticket.unlink(missing_ok=True)
    _waiter_of(ticket).unlink(missing_ok=True)
