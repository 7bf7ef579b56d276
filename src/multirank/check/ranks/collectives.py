"""Writes down each collective of the script before it is made, whichever library makes it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from multirank.check.journal import Collective, Entry
from multirank.check.ranks import lines
from multirank.standins import dispatch

# torch's operator: its usual name, and the argument whose size all ranks must agree on.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), ("all_to_all", None)),
    **dict.fromkeys(("barrier", "monitored_barrier_"), ("barrier", None)),
    "send": ("send", None),
    "recv_": ("recv", None),
}


@dataclass(frozen=True)
class Exchange:
    """A gather or a sum of floats, on the way to a loss."""

    name: str
    after: int
    """The sequence number of the last autograd node before it."""
    of_node: int | None
    """That of the node which made the tensor, if autograd knew nothing of this call."""
    index: int
    size: int
    """These two are this rank's place in the group."""
    line: str


class Log:
    def __init__(self, write: Callable[[Entry], None]) -> None:
        self.made: Counter[str] = Counter()
        """By group."""
        self.exchanges: list[Exchange] | None = None
        """Is added to, while it is a list."""
        self._write = write
        self._is_muted = False
        self._inside = threading.local()

    def install(self) -> None:
        dispatch.ahead_of_kernels(
            {
                operator.default: functools.partial(self._logged, *how)
                for name, how in _OPERATORS.items()
                if (operator := getattr(torch.ops.c10d, name, None))
            }
        )

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For the check's own."""
        before, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = before

    @contextlib.contextmanager
    def noting(self, exchanges: list[Exchange] | None) -> Iterator[None]:
        before, self.exchanges = self.exchanges, exchanges
        try:
            yield
        finally:
            self.exchanges = before

    def _logged(self, name: str, sized: int | None, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._inside, "kernel", False):  # a backend that is built on another
            return kernel(*args, **kwargs)
        if not self._is_muted or self.exchanges is not None:
            self._note(name, [] if sized is None else tree_leaves(args[sized]), args)
        self._inside.kernel = True
        try:
            return kernel(*args, **kwargs)
        finally:
            self._inside.kernel = False

    def _note(self, name: str, tensors: list[torch.Tensor], args: tuple[Any, ...]) -> None:
        at = next(at for at, value in enumerate(args) if isinstance(value, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(args[at])
        if group not in dist.distributed_c10d._world.pg_group_ranks:
            return
        ranks, key, line = dist.get_process_group_ranks(group), group.group_name, lines.here()
        first = tensors[0] if tensors else None
        is_exchange = first is not None and name in ("all_gather", "all_reduce")
        if self.exchanges is not None and first is not None and is_exchange:
            node = first.grad_fn if torch.is_grad_enabled() else None
            if first.is_floating_point() and (first.numel() > 1 or first.requires_grad):
                after = torch.autograd._get_sequence_nr() - 1
                place = group.rank(), len(ranks)
                self.exchanges.append(
                    Exchange(name, after, node and node._sequence_nr(), *place, line)
                )
        if self._is_muted:
            return
        size = ""
        if first is not None:
            size = f"{sum(t.numel() for t in tensors)} x {str(first.dtype).removeprefix('torch.')}"
        if name in ("broadcast", "scatter"):
            size += f" from rank {ranks[args[at + 1]]}"
        if name in ("send", "recv"):
            ranks = [dist.get_rank(), ranks[args[at + 1]]][:: 1 if name == "send" else -1]
            key = f"{key}, tag {args[at + 2]},"
        self.made[key := f"{key} {ranks}"] += 1
        self._write(Collective(key, ranks, name, size, line))
