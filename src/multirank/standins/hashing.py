"""Python seeds the hashes of strings anew in each process, so ranks may order a set differently.

A bug that follows from that would show in some runs only. Here, odd ranks get the opposite order.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from multirank.standins import active


class _InThisRanksOrder(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        active.note("sets in another order on odd ranks")
        return iter(sorted(super().__iter__(), key=repr, reverse=dist.get_rank() % 2 == 1))


def orders_that_differ(module: str) -> None:
    """For the sets that this module makes by calling `set`."""
    vars(sys.modules[module])["set"] = _InThisRanksOrder
