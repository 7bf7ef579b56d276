"""Compares what the ranks wrote down at every step: replicas, rates, samples and saves."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from multirank.check.checked import some_of
from multirank.check.journal import Collective, Ended, Entry, Loaded, Passed, Saved, Stepped
from multirank.oracle.gaps import Gap

E = TypeVar("E")
Journal = Sequence[Entry]
_KINDS = {
    "replicas": "replica",
    "same-data": "input",
    "same-order": "input",
    "partial-checkpoint": "checkpoint",
}


@dataclass(frozen=True)
class _Step:
    taken: Stepped
    was_reduced: bool
    """Whether any collective came between the step before and the end of this one."""


def entries(journal: Journal, kind: type[E]) -> list[E]:
    return [entry for entry in journal if isinstance(entry, kind)]


def _found(step: int, cause: str, name: str, text: str, reason: str, line: str) -> Gap:
    kind = _KINDS.get(cause, "update")
    return Gap(step, kind, name, 1, allowed=0, reason=reason, cause=cause, text=text, line=line)


def steps(journals: Sequence[Journal]) -> Iterator[Gap]:
    """Each rank against the first that has the same layers, up to their first difference."""
    layers = [next((list(e.weights) for e in entries(j, Stepped)), None) for j in journals]
    for second, own in enumerate(layers):
        alike = [r for r, theirs in enumerate(layers) if None in (own, theirs) or theirs == own]
        pieces = [r for r in alike if _pieces(journals[r]) == _pieces(journals[second])]
        for first in sorted({alike[0], pieces[0]} - {second}):
            yield from itertools.islice(_compare(journals, first, second), 1)


def _pieces(journal: Journal) -> list[str]:
    first = next((entry for entry in journal if isinstance(entry, Stepped)), None)
    return [piece for piece, _ in first.weights.values()] if first else []


def _by_clock(journal: Journal, other: int) -> tuple[dict[tuple[int, str, int], _Step], list[int]]:
    """Its steps, and its backward passes, by the collectives that it had shared with `other`.

    The steps' own numbers would not do: under DDP's join, ranks take different numbers of them.
    """
    found, passes, clock = {}, [], 0
    last: dict[str, int] = {}
    repeats: collections.Counter[tuple[int, str]] = collections.Counter()
    for entry in journal:
        if isinstance(entry, Collective):
            clock += other in entry.ranks
        elif isinstance(entry, Passed):
            passes.append(clock)
        elif isinstance(entry, Stepped):
            repeats[key := (clock, entry.optimizer)] += 1
            found[(*key, repeats[key])] = _Step(entry, clock > last.get(entry.optimizer, -1))
            last[entry.optimizer] = clock
    is_over = bool(journal) and isinstance(journal[-1], Ended)
    return found, [*passes, clock + is_over]


def _compare(journals: Sequence[Journal], *pair: int) -> Iterator[Gap]:
    sides = [_by_clock(journals[rank], other) for rank, other in (pair, pair[::-1])]
    for key in sorted(sides[0][0].keys() | sides[1][0].keys(), key=lambda key: key[::2]):
        one, other = (side[0].get(key) for side in sides)
        if one and other:
            yield from _differences(one, other, pair)
            continue
        taken, lacking = (one, 1) if one else (other, 0)
        *passes, reached = sides[lacking][1]
        theirs = {optimizer for _, optimizer, _ in sides[lacking][0]}
        is_shared = key[1] in theirs or not theirs  # and not, say, a probe that one rank trains
        if taken and is_shared and key[2] == 1 and key[0] in passes and reached > key[0]:
            number = taken.taken.number
            yield _found(
                number,
                "skipped-step",
                "the model",
                f"rank {pair[1 - lacking]} took this step and rank {pair[lacking]} left it out, "
                "so they now hold different models.",
                "each rank decides by its own loss or gradient. Reduce that first",
                taken.taken.line,
            )


def _differences(first: _Step, second: _Step, pair: Sequence[int]) -> Iterator[Gap]:
    one, other, ranks = first.taken, second.taken, f"ranks {pair[0]} and {pair[1]}"
    if list(one.weights) != list(other.weights):
        return
    if one.rates != other.rates:
        rates = next(((a, b) for a, b in zip(one.rates, other.rates, strict=False) if a != b), None)
        text = f"{ranks} have different learning rates"
        text += f": {rates[0]:g} and {rates[1]:g}." if rates else "."
        reason = "the schedule is stepped on one rank only, or by a number that is not reduced"
        yield _found(one.number, "rates", "the optimizer", text, reason, one.line)
    counts = {one.count, other.count} - {None}
    if one.had_state != other.had_state or (len(counts) > 1 and one.number == other.number):
        text = f"the optimizer's state differs between {ranks}"
        text += f": it has counted {one.count:g} and {other.count:g} steps." if counts else "."
        reason = "its state was loaded, or reset, on some ranks only"
        yield _found(one.number, "optimizer-state", "the optimizer", text, reason, one.line)
    apart = [
        name
        for name, (piece, checksum) in one.weights.items()
        if piece == other.weights[name][0] and checksum != other.weights[name][1]
    ]
    if apart:
        reason, line = "they were updated differently", one.line
        if overwritten := one.overwritten or other.overwritten:
            reason, line = "weights were overwritten between steps, and not alike", overwritten
        elif not first.was_reduced:
            reason = "no gradient was reduced in this step: is the wrapper no longer called?"
            line = one.forward_line
        elif len(apart) < sum(
            piece == other.weights[n][0] for n, (piece, _) in one.weights.items()
        ):
            reason = "only these are not reduced: unfrozen, or added, after the model was wrapped?"
        text = f"after this step, {ranks} hold different weights: {some_of(apart)}."
        yield _found(one.number, "replicas", apart[-1], text, reason, line)


def samples(journals: Sequence[Journal], data_ranks: Sequence[int]) -> Iterator[Gap]:
    """`data_ranks` are those that must each have data of their own."""
    epochs = {rank: _epochs(journals[rank]) for rank in data_ranks}
    for first, second in itertools.combinations(data_ranks, 2):
        for key in sorted(epochs[first].keys() & epochs[second].keys()):
            if gap := _overlap(epochs[first][key], epochs[second][key], first, second):
                yield gap
                break
    for own in epochs.values():
        yield from itertools.islice(_repeated(own), 1)


def _epochs(journal: Journal) -> dict[tuple[str, int], list[Loaded]]:
    found: dict[tuple[str, int], list[Loaded]] = {}
    for batch in entries(journal, Loaded):
        found.setdefault((batch.dataset, batch.epoch), []).append(batch)
    return found


def _order(batches: list[Loaded]) -> list[int]:
    return [sample for batch in batches for sample in batch.samples]


def _overlap(one: list[Loaded], other: list[Loaded], first: int, second: int) -> Gap | None:
    count = min(len(one), len(other))
    mine, theirs = _order(one[:count]), _order(other[:count])
    if not one[0].dataset or one[-1].share_used < 0.75:  # the script takes its part of each batch
        return None
    shared = len(set(mine) & set(theirs))
    # A sampler pads the last batches with samples from the first.
    is_more_than_padding = shared > len(one[0].samples) + max(first, second)
    may_repeat = one[0].may_repeat or len(set(mine)) < len(mine)
    if (mine != theirs or len(mine) < 4) and (may_repeat or not is_more_than_padding):
        return None
    return _found(
        0,
        "same-data",
        "the data",
        f"in one epoch, {shared} of the first {len(mine)} samples that rank {first} trains on "
        f"are given to rank {second} too.",
        "no DistributedSampler, or one whose rank or seed is wrong",
        one[0].line,
    )


def _repeated(epochs: dict[tuple[str, int], list[Loaded]]) -> Iterator[Gap]:
    for (dataset, number), batches in epochs.items():
        earlier = [epochs.get((dataset, number - back), []) for back in (1, 2)]
        # One that was cut short may be a warm-up, after which the script starts anew.
        is_whole = bool(earlier[0]) and earlier[0][-1].is_near_the_end
        orders = [_order(each) for each in (batches, *earlier[: 2 - is_whole])]
        count = min(map(len, orders))
        if batches[0].shuffles and count >= 8 and len({tuple(o[:count]) for o in orders}) == 1:
            yield _found(
                0,
                "same-order",
                "the data",
                "the sampler shuffles, but gives the same order in each epoch.",
                "sampler.set_epoch(epoch) is not called before each epoch",
                batches[0].line,
            )


def saves(journals: Sequence[Journal]) -> Iterator[Gap]:
    """A file of shards needs a companion from each other rank."""
    everyones = [entries(journal, Saved) for journal in journals]
    reached = min(
        float("inf")
        if entries(journal[-1:], Ended)
        else max((step.number for step in entries(journal, Stepped)), default=0)
        for journal in journals
    )
    for saved in (saved for saved in everyones[0] if saved.has_shards and saved.step < reached):
        paths = {s.path for own in everyones for s in own if s.step == saved.step and s.has_shards}
        if len(paths) == 1 < len(journals):
            yield _found(
                saved.step,
                "partial-checkpoint",
                saved.path,
                f"{saved.path} holds one rank's shards, and the other ranks' are saved nowhere.",
                "torch.save of a sharded state_dict. Gather it, or use a distributed checkpoint",
                saved.line,
            )
            return
