"""The same script on one rank, or on as few as hold one copy of the model.

It shows how the script weighs its loss there. And where the ranks edited their gradients, or their
optimizer reduced them, it is handed their gradients and weights, and the script does the rest.
"""

from __future__ import annotations

import contextlib
import copy
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.optim import Optimizer

from multirank.check import scale
from multirank.check.ranks import steps
from multirank.check.ranks.forward import Forward
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.recorder import Recorder
from multirank.check.ranks.replay import Replay
from multirank.check.ranks.stages import Links
from multirank.check.ranks.updates import parameters_of
from multirank.check.scale import Term, Weighed
from multirank.oracle import compare, layouts, reference
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Tensors

_EDITED = {"fp32": 1e-3, "bf16": 0.04}
"""How far an edited gradient may be off, by its dtype: an edit may round several times."""


@dataclass
class Handover:
    """One step of one optimizer, on the ranks."""

    weighed: Weighed
    number: int
    mean: Tensors
    final: Tensors
    weights: Tensors
    after: Tensors | None
    """The weights, where the optimizer reduced the gradients itself."""
    was_whole: bool

    def save(self, folder: Path) -> None:
        torch.save(self, folder / f"{len(list(folder.iterdir()))}.pt")


class Witness:
    def __init__(self, recorder: Recorder, count: int, folder: Path, end: Callable[[], None]):
        self._recorder, self._seen, self._count, self._end = recorder, recorder.seen, count, end
        handed = (torch.load(path, weights_only=False) for path in folder.iterdir())
        self._handed = {(one.weighed.optimizer, one.weighed.step): one for one in handed}
        self._taken: Counter[str] = Counter()
        self._terms: list[Term] = []
        self._hook_gain = 1.0
        self._stepping = contextlib.ExitStack()
        self._replayed: weakref.WeakKeyDictionary[Forward, int] = weakref.WeakKeyDictionary()
        self._given: dict[str, bool] = {}
        """By optimizer: whether the gradients that it was handed have a sure size."""

    @torch.no_grad()
    def after_backward(self) -> None:
        recorder, recorded = self._recorder, self._recorder.recorded
        if recorded.backward_passes == 1:
            self._terms = []
        # Passes are replayed as they come, as the script may edit gradients after any of them.
        fresh = replace(recorded, passes=[*map(copy.copy, recorder.reached())], direct=[])
        for forward, original in zip(fresh.passes, recorder.reached(), strict=True):
            forward.received = original.received[self._replayed.get(original, 0) :]
            self._replayed[original] = len(original.received)
        fresh.passes = [forward for forward in fresh.passes if forward.received]
        replay = Replay(fresh, Peers.alone(), (), Links(), recorder.log)
        replay.run(1)
        self._terms += replay.terms(recorder.edits.scale)
        self._hook_gain, recorded.terms = replay.hook_gain, []
        for (key, step), handed in self._handed.items():
            if step == self._taken[key] + 1:
                self._given[key] = self._put_in(handed)

    def _put_in(self, handed: Handover) -> bool:
        ranks, alone = handed.weighed, Weighed("", 0, [self._terms])
        key, factor, is_sure = ranks.heaviest(), 1.0, len(ranks.terms) == 1
        if key in alone.totals() and key is not None:
            factor = alone.totals()[key] / ranks.totals()[key]
            growths = scale.more_data(ranks, alone, key)
            is_sure = scale.power_of(factor, len(ranks.terms)) is not None or growths != [1]
            if ranks.factor and not handed.was_whole:  # they only reduced, so a sum must grow
                factor *= min(
                    growths, key=lambda growth: abs(growth * factor - (ranks.factor or 1))
                )
        for name, one in self._recorder.models.held.items():
            if name in handed.weights:
                _fill(one, one.parameter, handed.weights[name])
            if name in handed.mean and one.parameter.grad is not None:
                gradient = handed.mean[name] * factor * self._recorder.edits.scale
                _fill(one, one.parameter.grad, gradient)
        return is_sure

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, number: int) -> None:
        recorder, key = self._recorder, self._recorder.key(optimizer)
        if recorded := recorder.take():  # a pipeline divides once all backward passes are over
            divisor = max((forward.divisor or 1 for forward in recorded.passes), default=1)
            self._terms = [replace(term, total=term.total / divisor) for term in self._terms]
        self._taken[key] += 1
        self._stepping.enter_context(reference.eager())
        weighed = Weighed(key, self._taken[key], [self._terms], rates=steps.rates(optimizer))
        self._seen.weighed.append(replace(weighed, hook_gain=self._hook_gain))
        if not (handed := self._handed.get((key, self._taken[key]))):
            return
        held = recorder.held(parameters_of(optimizer))
        if handed.after is None:
            self._seen.gaps += self._edits(handed, held, optimizer)
            return
        for group, rate in zip(optimizer.param_groups, handed.weighed.rates, strict=False):
            group["lr"] = group["lr"] * 0 + rate
        for one in held:
            _fill(one, one.parameter, handed.weights[one.name])

    def _edits(self, handed: Handover, held: list[Held], optimizer: Optimizer) -> Iterator[Gap]:
        edits, ranks = self._recorder.edits, len(handed.weighed.terms)
        line, by = handed.weighed.edited_at or "", 1.0
        if getattr(optimizer, "grad_scale", None) is not None:
            by = edits.scale
        is_random = not torch.equal(torch.get_rng_state(), edits.random_state)
        is_sure = self._given.get(handed.weighed.optimizer) and not is_random
        for one in (one for one in held if one.name in handed.final):
            if (piece := one.gradient()) is None:
                continue
            found, expected = handed.final[one.name], reference.widened(piece.whole) / by
            size, factor = compare.distance(found, expected), compare.scale(found, expected)
            precision = compare.precision_of(one.parameter.dtype)
            allowed = _EDITED[precision]
            gap = Gap(handed.number, "edited gradient", one.name, size, "", factor, allowed=allowed)
            is_a_power = scale.power_of(factor, ranks) not in (None, 1) and math.isclose(
                size, abs(factor - 1), rel_tol=0.05
            )
            # With all of a reduced gradient, only a constant can differ from one process.
            if size > allowed and not (is_sure and (is_a_power or not handed.was_whole)):
                self._seen.not_compared.add(
                    f"how the script changes gradients, which varies with its data, at {line}"
                )
                continue
            reason = "the script clips or scales by what one rank has: its shard, or its own batch"
            if is_a_power and factor > 1:
                reason = f"on {ranks} ranks, gradients are summed, not averaged"
            elif is_a_power:
                reason = "gradients are divided by the number of ranks once too often"
            yield replace(gap, cause="gradient-edits", reason=reason, line=line)

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        key = self._recorder.key(optimizer)
        self._stepping.close()
        if (handed := self._handed.get((key, self._taken[key]))) and handed.after is not None:
            held = self._recorder.held(parameters_of(optimizer))
            expected = layouts.wholes({one.name: one.weight() for one in held})
            # Its own reduction may round, and the first step of Adam turns on each sign.
            is_muon = "muon" in type(optimizer).__name__.lower()
            kind = "orthogonal update" if is_muon else "low-bit update"
            reason = (
                "the optimizer reduces gradients itself, and not as one process would have them"
            )
            gaps = compare.updates(handed.number, kind, handed.weights, handed.after, expected)
            self._seen.gaps += [
                replace(gap, reason=reason, kind="update") for gap in gaps if gap.kind == kind
            ]
        self._seen.steps = max(self._taken.values())
        if self._recorder.is_done(self._taken, self._count):
            self._end()


def _fill(one: Held, tensor: torch.Tensor, value: torch.Tensor) -> None:
    """On one rank, a shard is the whole."""
    memory = getattr(tensor, "_local_tensor", tensor)
    memory = getattr(memory, "_tensor", memory).data
    if memory.is_sparse:
        one.parameter.grad = value.to(memory.device).to_sparse(memory.sparse_dim())
    elif memory.shape == value.shape:
        memory.copy_(value)
    else:
        memory.view(-1).narrow(0, one.offset, value.numel()).copy_(value.flatten())
