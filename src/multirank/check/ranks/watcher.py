"""Has each of the first steps compared in full, where all ranks take it together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch.optim import Optimizer

from multirank.base.failure import describe
from multirank.check import scale
from multirank.check.ranks import lines, locate, sameness, steps, updates
from multirank.check.ranks.gradients import Judged, StepCheck
from multirank.check.ranks.meeting import Meetings
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.recorder import Recorder
from multirank.check.ranks.replay import Recorded
from multirank.check.ranks.unset import Unset
from multirank.check.ranks.updates import UpdateCheck, parameters_of
from multirank.check.ranks.witness import Handover
from multirank.check.scale import Weighed
from multirank.oracle import compare, layouts, tolerances, torchao
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Piece, Tensors
from multirank.oracle.mismatch import NotChecked
from multirank.oracle.noise import Noise


@dataclass
class _Followed:
    """One optimizer, and any that takes its place."""

    steps: int = 0
    check: StepCheck | None = None
    """The one that its last step was compared with."""
    update: UpdateCheck | None = None
    can_repeat: bool = True
    noise: Noise = field(default_factory=Noise)
    last_gradients: Tensors = field(default_factory=dict)


@dataclass
class _Step:
    """One that the optimizer is taking."""

    number: int
    judged: Judged
    weighed: Weighed
    weights: dict[str, Piece]
    collectives: int


class Watcher:
    def __init__(
        self,
        recorder: Recorder,
        count: int,
        meetings: Meetings,
        unset: Unset,
        handover: Path,
        end: Callable[[], None],
    ) -> None:
        self.recorder, self.seen, self._meetings = recorder, recorder.seen, meetings
        self._count, self._unset, self._handover, self._end = count, unset, handover, end
        self._followed: dict[str, _Followed] = {}
        self._check: StepCheck | None = None
        self._step: _Step | None = None
        self._peers: Peers

    def after_backward(self) -> None:
        if self._meetings.was_missed():
            self._finish(is_early=True)

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, number: int) -> None:
        recorder, key = self.recorder, self.recorder.key(optimizer)
        followed, recorded = self._followed.setdefault(key, _Followed()), recorder.take()
        if recorded is None and followed.check is self._check:
            return
        if not self._meetings.hold("step"):
            return self._finish(is_early=True)
        if recorded is not None:
            self._check = self._begin(number, recorded)
            key = recorder.key(optimizer)
        check, held = self._check, recorder.held(parameters_of(optimizer))
        assert check is not None
        followed.check, followed.steps, check.step = check, followed.steps + 1, number
        self._refuse_strays(optimizer, held)
        fused = getattr(optimizer, "grad_scale", None) is not None
        judged = check.compare(held, fused, followed.noise, followed.last_gradients)
        self.seen.gaps += judged.gaps
        is_off = any(g.kind == "output" and g.is_beyond(self.seen.precision) for g in judged.gaps)
        recorder.is_locating = self._peers.any(is_off and not self.seen.first_wrong)
        names = [one.name for one in held if one.name in judged.mean]
        weighed = Weighed(key, followed.steps, check.terms, names, judged.factor)
        weighed.hook_gain, weighed.rates = check.replay.hook_gain, steps.rates(optimizer)
        self.seen.gaps += (replace(gap, step=number) for gap in scale.within_a_step(weighed))
        weights = {one.name: one.weight() for one in held}
        self._note_weights(check, weights)
        self._begin_update(followed, optimizer, held)
        self._step = _Step(number, judged, weighed, weights, recorder.log.made.total())
        return None

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        step, self._step, seen = self._step, None, self.seen
        if step is None:
            return
        if not self._meetings.hold("update"):
            return self._finish(is_early=True)
        followed = self._followed[self.recorder.key(optimizer)]
        seen.steps = max(seen.steps, min(followed.steps, self._count))
        if followed.update is not None:
            line = lines.here()
            seen.gaps += (replace(g, line=line) for g in followed.update.after_step(step.number))
        self._describe(optimizer)
        self._settle(step, optimizer)
        if self.recorder.is_done({k: f.steps for k, f in self._followed.items()}, self._count):
            self._finish(is_early=False)
        return None

    def _settle(self, step: _Step, optimizer: Optimizer) -> None:
        """Hands the witness what only it can judge."""
        judged, weighed, seen, after = step.judged, step.weighed, self.seen, None
        is_wrapping = bool(updates.why_not_repeatable(optimizer))
        if judged.unreduced and self.recorder.log.made.total() > step.collectives:
            held = self.recorder.held(parameters_of(optimizer))
            now = {one.name: one.weight() for one in held}
            apart = [gap for gap in self._replicas(step.number, now) if gap.size]
            if not is_wrapping and not self._peers.any(bool(apart)):
                after, weighed.edited_at, weighed.factor = layouts.wholes(now), lines.here(), None
                seen.notes.add(f"{type(optimizer).__name__} reduces the gradients itself")
        if judged.unreduced and after is None:
            seen.gaps += judged.unreduced
        if judged.is_edited and self._check:
            weighed.edited_at = next(iter(self._check.edits.lines), f"before {lines.here()}")
            what = "changes" if judged.was_whole or not judged.factor else "reduces"
            seen.notes.add(f"the script {what} gradients by its own code, at {weighed.edited_at}")
        seen.weighed.append(weighed)
        if weighed.edited_at is not None and not self._peers.stages:
            weights = layouts.wholes(step.weights)
            if self._peers.rank == 0:
                parts = judged.mean, judged.final, weights, after, judged.was_whole
                Handover(weighed, step.number, *parts).save(self._handover)

    def _finish(self, *, is_early: bool) -> None:
        recorder, seen = self.recorder, self.seen
        for optimizer in recorder.stepping():
            count = self._followed.get(recorder.key(optimizer), _Followed()).steps
            if count < seen.steps:
                name = type(optimizer).__name__
                seen.not_compared.add(f"steps after {count} of an optimizer, {name}")
        if is_early:
            seen.not_compared.add(
                f"steps after {seen.steps} in full: the ranks did not take the next one together"
            )
        self._end()

    def _note_weights(self, check: StepCheck, weights: dict[str, Piece]) -> None:
        """In forward or backward, only the model itself may change them. After that, the script."""
        started = {n: w for forward in check.recorded.passes for n, w in forward.weights.items()}
        moved = {n: size for n, size in check.edits.overwritten.items() if n in weights}
        for name in (name for name in moved if name not in check.replay.rewritten):
            kind, line = "value before the step", check.recorded.line
            self.seen.gaps.append(Gap(check.step, kind, name, moved[name], line=line))
        kept = [name for name in weights if name in started and moved.get(name) == 0]
        if any(not torch.equal(weights[name].local, started[name].local) for name in kept):
            self.seen.notes.add(f"the script changes weights between backward and {lines.here()}")
        if check.replay.has_hooks:
            self.seen.notes.add("hooks on parameters see each rank's gradient, and were replayed")

    def _begin(self, step: int, recorded: Recorded) -> StepCheck:
        recorder, is_first, seen = self.recorder, self._check is None, self.seen
        peers = self._peers = recorder.peers()
        held = list(recorder.models.held.values())
        if not any(peers.gather(bool(recorded.passes))):
            raise NotChecked(
                "backward reached no module that was seen to run. The check follows a model that "
                "is called as model(...), in the main thread"
            )
        seen.devices |= {one.device.type for one in held}
        sizes = {one.name: one.elements for one in held}
        if any(theirs != sizes for theirs in peers.gather(sizes)):
            raise NotChecked(
                "the ranks hold different parameters. A pipeline is followed if it is built with "
                "torch.distributed.pipelining, and experts if they are one DTensor"
            )
        started = {n: w for forward in recorded.passes[::-1] for n, w in forward.weights.items()}
        shared = set.intersection(*peers.gather(set(started)))
        weights = {one.name: started[one.name] for one in held if one.name in shared}
        replicas: list[Gap] = []
        if is_first:  # from then on, their checksums are compared after each step
            seen.gaps += recorder.wrapping.gaps(held, weights, peers)
            replicas += self._replicas(step, weights)
            for prefix, model in recorder.models.wholes.items():
                traits = locate.traits(model, held, "compile" in seen.features)
                seen.traits |= {prefix + name: words for name, words in traits.items() if name}
            if recorder.wrapping.began_on_meta:
                seen.not_compared.add("the values that weights are given after the meta device")
        layouts.wholes(weights)
        check = StepCheck(step, recorded, recorder, peers, {id(one.parameter) for one in held})
        untrained = {gap.name for gap in replicas if gap.size} - check.expected.keys()
        untrained = set().union(*peers.gather(untrained))
        if untrained and not peers.any(sameness.are_used(recorded.passes, untrained)):
            replicas = [gap for gap in replicas if gap.name not in untrained]  # such as an average
        is_off = [any(g.is_beyond(seen.precision) for g in gaps) for gaps in (replicas, check.gaps)]
        if peers.any(all(is_off) and not seen.wrappers):
            raise NotChecked("no wrapper was seen, and the ranks seem to split the model by hand")
        seen.gaps += (*replicas, *check.gaps, *self._holds(step, recorded, check))
        seen.gaps += (compare.narrowed(step, *pair) for pair in recorded.narrowed.items())
        self._compare_models(check, is_first)
        return check

    def _compare_models(self, check: StepCheck, is_first: bool) -> None:
        seen, peers, passes = self.seen, self._peers, check.recorded.passes
        index = check.tensor_peers.index(peers.rank) if check.tensor_peers else 0
        twin = peers.ranks[peers.gather(index).index(index)]
        if is_first:
            seen.gaps += sameness.never_set(passes, self._unset, peers)
        seen.gaps += sameness.of_passes(check.step, passes, peers, twin, is_first)
        seen.gaps += sameness.of_frozen(check.step, self.recorder.frozen, peers)
        self.recorder.frozen = {}
        if all(peers.gather(bool(passes and passes[0].inner_outputs))):
            allowed = tolerances.usual("output", seen.precision)
            seen.first_wrong = locate.first_wrong(passes[0], allowed, index)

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
        reason = "it was left out of the optimizer. If that is meant, freeze it"
        if has_strays:
            reason = "the optimizer has other tensors than the model's: built before sharding?"
        for name, is_held in trained.items():
            text = f"`{name}` gets a gradient, and no optimizer has it."
            gap = Gap(step, "optimizer entry", name, float(not is_held), reason=reason, text=text)
            yield replace(gap, line=self.seen.optimizer_line)

    def _refuse_strays(self, optimizer: Optimizer, held: list[Held]) -> None:
        known = {id(one.parameter) for one in held}
        strays = [p for p in parameters_of(optimizer) if id(p) not in known and p.grad is not None]
        if any(stray.grad.any() for stray in strays):
            raise NotChecked(
                "the optimizer steps tensors that are no model's parameters, such as fp32 copies "
                "that the script keeps itself"
            )

    def _begin_update(self, followed: _Followed, optimizer: Optimizer, held: list[Held]) -> None:
        if not followed.can_repeat:
            return
        names = {id(one.parameter): one.name for one in held[::-1]}
        try:
            if not (why_not := updates.why_not_repeatable(optimizer)):
                old = followed.update
                if not old or old.real is not optimizer or {*old.parameters} != {*names.values()}:
                    followed.update = UpdateCheck(optimizer, names, self._peers)
                assert followed.update is not None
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
