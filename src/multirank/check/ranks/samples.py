"""Follows the samples that torch's DataLoader gives, and writes down those that are trained on."""

from __future__ import annotations

import collections
import functools
import hashlib
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, dataloader, default_convert

from multirank.check.journal import Entry, Loaded
from multirank.check.ranks import lines, trees
from multirank.oracle import compare

_FOR_A_FINGERPRINT = 10.0


@dataclass
class _Epoch:
    loader: DataLoader
    indices: collections.deque[Any] = field(default_factory=collections.deque)
    """Workers are given theirs ahead of time."""
    number: int | None = None
    dataset: str = ""
    batches: int = 0


class Samples:
    def __init__(self, write: Callable[[Entry], None]) -> None:
        self._write = write
        self._waiting: list[tuple[_Epoch, list[int], str]] = []
        self._epochs: collections.Counter[str] = collections.Counter()
        self._fingerprints: dict[int, tuple[Any, str]] = {}
        self._loaded = self._used = 0
        self.trained: list[int] = []
        """The last batch's."""

    def install(self) -> None:
        kind = dataloader._BaseDataLoaderIter
        for name in ("__init__", "_reset"):
            setattr(kind, name, _beginning_an_epoch(getattr(kind, name)))
        next_index, next_batch = kind._next_index, kind.__next__

        def noting_indices(iterator: Any) -> Any:
            iterator._epoch_under_check.indices.append(indices := next_index(iterator))
            return indices

        def noting_the_batch(iterator: Any) -> Any:
            batch, epoch = next_batch(iterator), iterator._epoch_under_check
            indices: Any = epoch.indices.popleft() if epoch.indices else None
            indices = indices.tolist() if hasattr(indices, "tolist") else indices
            indices = indices if isinstance(indices, list | tuple | range) else [indices]
            is_known = all(hasattr(index, "__index__") for index in indices)
            if is_known and not isinstance(epoch.loader.dataset, IterableDataset):
                self._waiting.append((epoch, [*map(int, indices)], lines.here()))
            return batch

        kind._next_index, kind.__next__ = noting_indices, noting_the_batch

    def before_forward(self, rows: int | None) -> None:
        """`rows` is None for a forward pass that trains nothing."""
        waiting, self._waiting = self._waiting, []
        if rows is None:  # a teacher's comes before the student's, and an evaluation's does not
            self._waiting = waiting[-1:]
            return
        # Of another iterator, it is what an evaluation has left, or a look at one batch.
        waiting = [each for each in waiting if each[0] is waiting[-1][0]]
        self._used += rows
        self._loaded += sum(len(indices) for _, indices, _ in waiting)
        for epoch, indices, line in waiting:
            if epoch.number is None:
                epoch.dataset = self._fingerprint(epoch.loader.dataset)
                self._epochs[epoch.dataset] += 1
                epoch.number = self._epochs[epoch.dataset]
            samplers = list(_samplers(epoch.loader))
            shuffles = any(
                hasattr(each, "set_epoch") and getattr(each, "shuffle", False) is True
                for each in samplers
            )
            repeats = any(getattr(each, "replacement", False) for each in samplers)
            repeats |= any(isinstance(s, RandomSampler) and bool(s._num_samples) for s in samplers)
            epoch.batches += 1
            is_last = all(hasattr(each, "__len__") for each in samplers)
            is_last = is_last and epoch.batches + 2 > len(epoch.loader)
            share, self.trained = self._used / max(self._loaded, 1), indices
            self._write(
                Loaded(
                    epoch.dataset, epoch.number, indices, is_last, shuffles, repeats, share, line
                )
            )

    def _fingerprint(self, dataset: Any) -> str:
        """Taken in a fork, as reading a sample may open files or move a generator."""
        if id(dataset) not in self._fingerprints:
            forks = multiprocessing.get_context("fork")
            reading, writing = forks.Pipe(duplex=False)
            child = forks.Process(target=_send_fingerprint, args=(dataset, writing))
            child.start()
            writing.close()
            try:
                found = reading.recv() if reading.poll(_FOR_A_FINGERPRINT) else ""
            except EOFError:
                found = ""
            child.kill()
            child.join()
            self._fingerprints[id(dataset)] = dataset, found
        return self._fingerprints[id(dataset)][1]


def _beginning_an_epoch(real: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real)
    def begin(iterator: Any, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
        iterator._epoch_under_check = _Epoch(loader)
        real(iterator, loader, *args, **kwargs)

    return begin


def _samplers(holder: Any, depth: int = 4) -> Iterator[Any]:
    for name in ("sampler", "batch_sampler") if depth else ():
        if (sampler := getattr(holder, name, None)) is not None:
            yield sampler
            yield from _samplers(sampler, depth - 1)


def _send_fingerprint(dataset: Any, pipe: Any) -> None:
    """Some samples, with their random augmentation drawn alike on every rank."""
    torch.set_num_threads(1)

    def sample(index: int) -> Any:
        torch.default_generator.manual_seed(0)
        random.seed(0)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(0)
        return default_convert(dataset[index])

    try:
        count = len(dataset)
        found = [sample(index) for index in (0, count // 2, count - 1)]
        tensors = [[tensor for _, tensor in trees.tensors(each)] for each in found]
        largest = {compare.digest(max(own, key=torch.numel)) for own in tensors if own}
        digest = hashlib.sha1(repr(trees.mapped(found, compare.digest)).encode()).hexdigest()
        # One that draws its samples at random, whatever the index, gives each rank its own.
        pipe.send("" if len(largest) == 1 else f"{count} {digest[:12]}")
    except Exception:
        pipe.send("")
