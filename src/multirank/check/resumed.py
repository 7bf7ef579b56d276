"""Compares a run that was resumed from its checkpoint with the run that went on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from multirank.check.checked import some_of
from multirank.check.drift import Journal, entries
from multirank.check.journal import Restored, Saved, Snapshot
from multirank.oracle.gaps import Gap
from multirank.oracle.mismatch import NotChecked

_LOST = {
    "weights": ("the weights", "they are not saved, not loaded, or saved at another step"),
    "optimizer": ("the optimizer's state", "it is not saved, or not loaded on every rank"),
    "schedule": (
        "the learning rate's schedule",
        "the scheduler's state or the step is not restored",
    ),
    "scaler": ("the scale of the loss", "the GradScaler's state is not saved or not loaded"),
    "random": ("the random state", "each rank must save its own, and set it just before training"),
    "data": ("the place in the data", "the loader, or the generator of the batches, starts anew"),
}
_WITH_OTHER_RANKS = ("weights", "optimizer", "schedule", "scaler")
_SAME, _AFTER_A_STEP = 1e-9, 1e-4


def checkpoint(journals: Sequence[Journal], has_ended: bool) -> Saved:
    """The first. Raises if there is nothing to resume from, or to compare with."""
    saves = [saved for own in journals for saved in entries(own, Saved) if saved.step]
    if not saves:
        raise NotChecked(
            f"the script saved no checkpoint {'before it ended' if has_ended else 'in time'}. Pass "
            "it its own option to save after a few steps. Saves are seen through torch.save, "
            "safetensors and torch.distributed.checkpoint"
        )
    first = min(saves, key=lambda saved: saved.step)
    if not entries(journals[0], Snapshot):
        raise NotChecked(
            f"the script took no step after its first checkpoint, at step {first.step}. Pass it "
            "its own options to save sooner or to train longer"
        )
    return first


def compare(went_on: Sequence[Journal], again: Sequence[Journal], saved: Saved) -> Iterator[Gap]:
    is_alike = len(went_on) == len(again)
    ranks = [
        list(zip(entries(one, Snapshot), entries(other, Snapshot), strict=False))
        for one, other in zip(went_on, again if is_alike else again[:1], strict=False)
    ]
    if not ranks[0]:
        raise NotChecked("the resumed script took no step. Pass it more steps in --resume-args")
    first = ranks[0][0]
    has_read = any(entries(own, Restored) for own in again)
    weights = first[0].parts["weights"]
    was_lost = len(_apart(*first, "weights", _SAME)) > len(weights) / 2
    reads = [sum(len(entries(own, Restored)) for own in run[:1]) for run in (went_on, again)]
    if was_lost and (not has_read or reads[1] <= reads[0]):
        raise NotChecked(
            "started again, the script did not load its checkpoint. Pass its own option for that "
            f'in --resume-args "...". It saved {saved.path or "it"} at {saved.line}'
        )
    lost: dict[str, list[str]] = {}
    for rank, pairs in enumerate(ranks):
        for part, names in _lost(pairs, rank):
            if names and (is_alike or part in _WITH_OTHER_RANKS):
                lost.setdefault(part, names)
    for part, (what, reason) in _LOST.items():
        if is_alike or part in _WITH_OTHER_RANKS:
            names = lost.get(part, [])
            text = f"resuming from the checkpoint of step {saved.step} loses {what}"
            text += f": {some_of(names)}." if part in ("weights", "optimizer") else "."
            size = 1 / (1 + list(_LOST).index(part)) if names else 0
            yield _gap(first[0].step, part, size, text, reason, saved)
    later = [(a, _apart(a, b, "weights", _AFTER_A_STEP)) for a, b in ranks[0][1:]]
    for snapshot, names in later if is_alike and not lost else ():
        text = "resumed from the same weights, state and data, the run trains something else."
        reason = "something that the loss rests on is not in the checkpoint, such as an average"
        yield _gap(snapshot.step, "steps", float(bool(names)), text, reason, saved)


def _lost(pairs: list[tuple[Snapshot, Snapshot]], rank: int) -> Iterator[tuple[str, list[str]]]:
    for first in pairs[:1]:
        # Other ranks may keep batch norm's statistics of their own, which nobody saves.
        buffers = [] if rank else _apart(*first, "buffers", _SAME)
        yield "weights", _apart(*first, "weights", _SAME) + buffers
        yield from ((part, _apart(*first, part, _SAME)) for part in ("optimizer", "scaler"))
        if all(snapshot.parts["random"] for snapshot in pairs[-1]):
            yield "random", _apart(*pairs[-1], "random", _SAME)
    for pair in pairs:
        yield "schedule", _apart(*pair, "schedule", _SAME)
        has_samples = bool(pair[0].parts["samples"]["indices"])
        yield "data", _apart(*pair, "samples" if has_samples else "inputs", _SAME)
    for first in pairs[:1]:  # the same samples, with other noise
        if first[0].parts["samples"]["indices"] and not _apart(*first, "samples", _SAME):
            yield "random", _apart(*first, "inputs", _SAME)


def _apart(one: Snapshot, other: Snapshot, part: str, tolerance: float) -> list[str]:
    def is_same(mine: list[float], theirs: list[float]) -> bool:
        floor = tolerance * math.sqrt(abs(mine[0])) if mine else 0
        return len(mine) == len(theirs) and all(
            math.isclose(a, b, rel_tol=tolerance, abs_tol=floor * bool(at))
            for at, (a, b) in enumerate(zip(mine, theirs, strict=True))
        )

    theirs = other.parts[part]
    return [
        n
        for n, mine in one.parts[part].items()
        if not is_same(mine, theirs.get(n, [0.0] * len(mine)))
    ]


def _gap(step: int, part: str, size: float, text: str, reason: str, saved: Saved) -> Gap:
    cause, kind = f"resume-{part}", f"resumed {part}"
    return Gap(step, kind, part, size, "", None, "", 0, reason, cause, text, saved.line)
