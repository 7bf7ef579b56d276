"""Has each step of a run compared, and ends the run after the last, or the first that is off."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch.optim import Optimizer

from multirank.base.failure import describe
from multirank.check import updates
from multirank.check.checked import Seen
from multirank.check.gradients import StepCheck
from multirank.check.peers import Peers
from multirank.check.recorder import Recorder
from multirank.check.replay import Recorded
from multirank.check.updates import UpdateCheck, parameters_of
from multirank.oracle import compare, layouts, torchao
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Piece, Tensors
from multirank.oracle.mismatch import NotChecked
from multirank.oracle.noise import Noise

# So many times the steps may go by, while an optimizer that steps less often catches up.
_PATIENCE = 10


@dataclass
class _Followed:
    """One optimizer."""

    optimizer: Optimizer
    steps: int = 0
    check: StepCheck | None = None
    """The one that its last step was compared with."""
    update: UpdateCheck | None = None
    can_repeat: bool = True
    noise: Noise = field(default_factory=Noise)
    last_gradients: Tensors = field(default_factory=dict)


class Watcher:
    def __init__(self, steps: int, end: Callable[[], NoReturn]) -> None:
        self.seen = Seen("fp32")
        self.recorder = Recorder(self.seen)
        self._steps, self._end = steps, end
        self._followed: dict[int, _Followed] = {}
        self._check: StepCheck | None = None
        self._started: dict[str, Piece] = {}
        self._peers: Peers

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> bool:
        """Whether this step counts. One that follows no backward pass only sets up state."""
        followed = self._followed.setdefault(id(optimizer), _Followed(optimizer))
        recorded = self.recorder.take()
        if recorded is None and followed.check is self._check:
            return False
        if followed.steps == self._steps * _PATIENCE:
            self._end()
        step, gaps = followed.steps + 1, self.seen.gaps
        if recorded is not None:
            self._check = self._begin(step, recorded)
        assert self._check is not None
        followed.check, followed.steps = self._check, step
        held = self.recorder.held(parameters_of(optimizer))
        self._refuse_strays(optimizer, held)
        fused = getattr(optimizer, "grad_scale", None) is not None
        gaps += self._check.compare(held, fused, followed.noise, followed.last_gradients)
        kept = [one for one in held if one.name in self._started.keys() - self._check.rewritten]
        now = {one.name: one.weight().local for one in kept}
        then = {name: self._started[name].local for name in now}
        gaps += compare.unchanged(step, "value before the step", now, then)
        self._begin_update(followed, held)
        return True

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        followed, seen = self._followed[id(optimizer)], self.seen
        seen.steps = max(seen.steps, min(followed.steps, self._steps))
        if followed.update is not None:
            seen.gaps += followed.update.after_step(followed.steps)
        self._describe(optimizer)
        if not self._is_off():
            weights = {
                one.name: one.weight() for one in self.recorder.held(parameters_of(optimizer))
            }
            seen.gaps += self._replicas(followed.steps, weights)
        if self._is_off() or not self.behind():
            self._end()

    def behind(self) -> dict[Optimizer, int]:
        """The optimizers of a model that has run, and have not yet taken the steps asked for."""
        optimizers = list(self.recorder.optimizers)
        inner = {id(part) for optimizer in optimizers for part in vars(optimizer).values()}
        steps = {
            optimizer: self._followed.get(id(optimizer), _Followed(optimizer)).steps
            for optimizer in optimizers
            if id(optimizer) not in inner and self.recorder.held(parameters_of(optimizer))
        }
        return {optimizer: count for optimizer, count in steps.items() if count < self._steps}

    def _is_off(self) -> bool:
        return self._peers.anywhere(
            any(gap.is_beyond(self.seen.precision) for gap in self.seen.gaps)
        )

    def _begin(self, step: int, recorded: Recorded) -> StepCheck:
        recorder, is_first = self.recorder, self._check is None
        if is_first:
            self._peers = Peers(tuple(sorted(recorder.stages.values())))
        peers, held = self._peers, list(recorder.models.held.values())
        if not any(peers.gather(bool(recorded.passes))):
            raise NotChecked(
                "backward reached no module that was seen to run. The check follows a model that "
                "is called as model(...), in the main thread"
            )
        self.seen.devices |= {one.device.type for one in held}
        sizes = {one.name: one.elements for one in held}
        if any(theirs != sizes for theirs in peers.gather(sizes)):
            raise NotChecked(
                "the ranks hold different parameters. A pipeline is followed if it is built with "
                "torch.distributed.pipelining, and experts if they are one DTensor"
            )
        self._started = {
            n: w for forward in recorded.passes[::-1] for n, w in forward.weights.items()
        }
        shared = set.intersection(*peers.gather(set(self._started)))
        weights = {one.name: self._started[one.name] for one in held if one.name in shared}
        replicas: list[Gap] = []
        if is_first:  # from then on, they are compared after each step
            self.seen.gaps += recorder.wrapping.gaps(held, weights, peers)
            replicas += self._replicas(step, weights)
        real = {id(one.parameter) for one in held}
        check = StepCheck(step, recorded, recorder.edits, recorder.models, peers, real)
        is_off = [any(gap.size for gap in gaps) for gaps in (replicas, check.gaps)]
        if peers.any(all(is_off) and not self.seen.wrappers):
            raise NotChecked("no wrapper was seen, and the ranks seem to split the model by hand")
        self.seen.gaps += (*replicas, *check.gaps, *self._holds(step, recorded, check))
        self.seen.gaps += (compare.narrowed(step, *pair) for pair in recorded.narrowed.items())
        return check

    def _replicas(self, step: int, weights: dict[str, Piece]) -> Iterator[Gap]:
        mine = {
            name: (piece.position, compare.digest(piece.local)) for name, piece in weights.items()
        }
        everyones = self._peers.gather(mine)
        copies = {name: {theirs[name] for theirs in everyones} for name in mine}
        positions = {name: {position for position, _ in pairs} for name, pairs in copies.items()}
        if all(len(copies[name]) == len(positions[name]) for name in mine):
            replicated = (name for name in mine if len(positions[name]) < self._peers.count)
            yield from (Gap(step, "replica", name, 0) for name in replicated)
        else:
            yield from compare.replicas(step, layouts.wholes(weights), self._peers.group)

    def _holds(self, step: int, recorded: Recorded, check: StepCheck) -> Iterator[Gap]:
        """A model that no optimizer touches and no wrapper holds is a teacher, or a loss."""
        optimized = self.recorder.optimized()
        has_strays = bool(optimized - {id(o.parameter) for o in self.recorder.models.held.values()})
        trained = {
            one.name: id(one.parameter) in optimized
            for forward in recorded.passes
            if has_strays
            or forward.is_wrapped
            or any(id(o.parameter) in optimized for o in forward.held)
            for one in forward.held
            if one.name in check.expected
        }
        reason = "it gets a gradient and no optimizer has it: left out? If that is meant, freeze it"
        if has_strays:
            reason = "the optimizer has other tensors than the model's: built before sharding?"
        for name, is_held in trained.items():
            detail = "" if is_held else " (no optimizer has it)"
            yield Gap(step, "optimizer entry", name, float(not is_held), detail, reason=reason)

    def _refuse_strays(self, optimizer: Optimizer, held: list[Held]) -> None:
        known = {id(one.parameter) for one in held}
        strays = [p for p in parameters_of(optimizer) if id(p) not in known and p.grad is not None]
        if any(stray.grad.any() for stray in strays):
            raise NotChecked(
                "the optimizer steps tensors that are no model's parameters, such as fp32 copies "
                "that the script keeps itself"
            )

    def _begin_update(self, followed: _Followed, held: list[Held]) -> None:
        optimizer = followed.optimizer
        if not followed.can_repeat:
            return
        names = {id(one.parameter): one.name for one in held[::-1]}
        try:
            if not (why_not := updates.why_not_repeatable(optimizer)):
                if followed.update is None or set(followed.update.parameters) != set(
                    names.values()
                ):
                    followed.update = UpdateCheck(optimizer, names, self._peers)
                followed.update.before_step()
        except Exception as error:
            why_not = f"it does not run on plain copies ({describe(error).splitlines()[0]})"
        if why_not := max(self._peers.gather(why_not)):
            followed.update, followed.can_repeat = None, False
            self.seen.not_compared.add(f"the update of {type(optimizer).__name__}: {why_not}")
        elif followed.update and followed.update.hides_decay():
            self.seen.not_compared.add("weight decay, which is too small for bf16 weights to show")

    def _describe(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        if torchao.quantizes(optimizer):
            states = [state.values() for state in optimizer.state.values()]
            count = sum(any(map(torchao.is_quantized, state)) for state in states)
            name += f" with {count} of {len(states)} states quantized"
        self.seen.features.add(name)
