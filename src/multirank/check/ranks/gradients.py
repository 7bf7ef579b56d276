"""Compares the inputs, outputs and gradients of one step with those of one process.

What backward leaves must be what the replay gives. What the script then does to it by its own code
is only noted here: the witness shows what it would do on one process.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from multirank.check.ranks import stages
from multirank.check.ranks.edits import Edits, Gradients
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.recorder import Recorder
from multirank.check.ranks.replay import Recorded, Replay
from multirank.oracle import compare, layouts, reference, tolerances
from multirank.oracle.compare import Moved
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Tensors
from multirank.oracle.mismatch import NotChecked
from multirank.oracle.noise import Noise, Nudge
from multirank.standins import numerics

T = TypeVar("T")


@dataclass
class Judged:
    """One optimizer's gradients."""

    gaps: list[Gap]
    mean: Tensors
    """What backward left, as a mean over the ranks."""
    factor: float | None
    """The gradients before torch's clipping, as a multiple of that; None if they are none."""
    final: Tensors = field(default_factory=dict)
    is_edited: bool = False
    was_whole: bool = True
    """Whether each rank had all of the reduced gradient, as the script began to edit it."""
    unreduced: list[Gap] = field(default_factory=list)
    """These stand unless the optimizer reduces gradients itself."""


class StepCheck:
    """What was recorded is replayed once, however many optimizers then take a step on it."""

    def __init__(
        self, step: int, recorded: Recorded, recorder: Recorder, peers: Peers, real: Collection[int]
    ) -> None:
        self.step, self.recorded, self._peers = step, recorded, peers
        self.edits: Edits = recorder.edits
        self._models, self._seen = recorder.models, recorder.seen
        self.gaps: list[Gap] = []
        """Those that belong to no one optimizer."""
        self.tensor_peers = self._ranks_with_one_batch()
        self._is_split_over_tp = False
        self.gaps += self._inputs()
        self._data_ranks = peers.count // max(len(self.tensor_peers), 1)
        # Where TP ranks each have a part of the batch, their gradients add up.
        shares = self._data_ranks if self._is_split_over_tp else peers.count
        self._share = 1 / shares / self.edits.scale
        if peers.count > self._data_ranks and not self._is_split_over_tp:
            self._find_partial_gradients()
        links = stages.join(step, recorded.passes, peers)
        self.gaps += links.gaps
        self.replay = Replay(recorded, peers, real, links, recorder.log)
        self._outputs, self.expected = self.replay.run(self._share)
        everyones = self._by_rank(
            [] if recorded.cleared_at else self.replay.terms(self.edits.scale)
        )
        self.terms = [everyones[rank] for rank in self._seen.data_ranks]
        self._seen.precision = max(peers.gather(self._precision()), key=tolerances.PRECISIONS.index)

    def _ranks_with_one_batch(self) -> tuple[int, ...]:
        """Those of TP. Ranks that only split the experts may have one batch, or each its own."""
        held = self._models.held.values()
        found = max((one.tensor_peers for one in held if not one.is_experts), key=len, default=())
        widest = max((one.tensor_peers for one in held), key=len)
        if len(widest) == len(found):
            return found
        everyones = self._by_rank(self._digests())
        return widest if all(everyones[rank] == everyones[widest[0]] for rank in widest) else found

    def _find_partial_gradients(self) -> None:
        """Where TP ranks have one plain output and different gradients for it, each has a part."""
        plain = [(f, p, g) for f in self.recorded.passes for p, g in f.received if not g.gather]
        mine = [(compare.digest(f.outputs[p].local), compare.digest(g.local)) for f, p, g in plain]
        everyones = self._by_rank(mine)
        theirs = zip(*(everyones[rank] for rank in self.tensor_peers), strict=False)
        for (forward, path, _), pairs in zip(plain, theirs, strict=False):
            if len({output for output, _ in pairs}) == 1 < len(set(pairs)):
                forward.partial.add(path)

    def _digests(self) -> list[bytes]:
        return [digest for forward in self.recorded.passes for digest in forward.input_digests()]

    def _by_rank(self, mine: T) -> dict[int, T]:
        return dict(zip(self._peers.ranks, self._peers.gather(mine), strict=True))

    def _precision(self) -> str:
        held = self._models.held.values()
        floats = {dtype for dtype in self.replay.dtypes if dtype.is_floating_point}
        self._seen.features |= {str(dtype).removeprefix("torch.") for dtype in floats}
        if self._models.has_float8:
            return "float8"
        if any(one.device.type == "cuda" for one in held) and numerics.may_use_tf32():
            return "bf16"
        reduced = {compare.precision_of(one.reduced) for one in held if one.trainable}
        return "bf16" if "bf16" in reduced else self.replay.precision()

    def _inputs(self) -> Iterator[Gap]:
        mine, peers = self._digests(), self._peers
        everyones = self._by_rank((mine, min(self.tensor_peers, default=peers.rank)))
        inputs = {first: everyones[first][0] for _, first in everyones.values()}
        self._seen.data_ranks = sorted(inputs)
        self._is_split_over_tp = any(own != inputs[first] for own, first in everyones.values())
        twins = [first for first, theirs in inputs.items() if theirs == mine]
        if len(twins) > 1 and mine:
            line = self.recorded.passes[0].site
            text = f"ranks {twins[0]} and {twins[1]} were given the same batch."
            reason = "every rank trains on the same data: no DistributedSampler, or one seed?"
            yield Gap(self.step, "input", "the model", 1, reason=reason, text=text, line=line)
        elif peers.count > 1:
            yield Gap(self.step, "input", "the model", 0)

    def compare(self, held: list[Held], fused: bool, noise: Noise, last: Tensors) -> Judged:
        """For one optimizer's parameters. `last` holds their gradients at its previous step."""
        edits, peers, own = self.edits, self._peers, {one.name for one in held}
        self._own = own
        now, unclipped = edits.read(held), edits.unclipped
        if peers.anywhere(unclipped is not None):  # a script may clip on one rank, for a log
            unclipped = unclipped or edits.read(self._models.held.values())
        final = self._whole(now, undo_scale=fused)
        everything = self._whole(unclipped, undo_scale=True) if unclipped else final
        before = {name: value for name, value in everything.items() if name in own}
        left = self._whole(edits.left or Gradients({}, set()), undo_scale=True, only=own)
        left = peers.mean(left) if left else {}
        raw = before
        if peers.any(bool(edits.raw and not edits.raw.equals(unclipped or now, own))):
            raw = self._whole(edits.raw or now, undo_scale=True, only=own)
            raw = before if self._is_alike(raw, before) else raw
        judged = self._judge_either(raw, before, final, left, noise)
        if unclipped:
            clipped = final
            if peers.any(bool(edits.clipped and not edits.clipped.equals(now, own))):
                clipped = self._whole(edits.clipped or now, undo_scale=True, only=own)
                judged.is_edited |= not self._is_alike(clipped, final)
            judged.gaps += self._clipping(held, clipped, edits.clipped_as_one(everything, peers))
        judged.was_whole &= not any(piece and piece.gather for piece in now.pieces.values())
        judged.gaps += self._stale(left, last)
        judged.final = final
        last.update(final)
        return judged

    def _judge_either(
        self, raw: Tensors, before: Tensors, final: Tensors, left: Tensors, noise: Noise
    ) -> Judged:
        """`raw` is what backward left. The wrapper may have reduced it, or the script later."""
        direct = self._judge(before, left, noise) if raw is before else None
        if direct and not self._is_off(direct.gaps):
            return direct
        was_reduced = self._is_agreed(raw)
        if direct and was_reduced:
            return direct
        pooled = self._judge(raw if was_reduced else self._peers.mean(raw), left, noise)
        if self._is_off(pooled.gaps):
            direct = direct or self._judge(before, left, noise)
            if not self._is_off(direct.gaps) or not was_reduced:
                return direct
            return pooled
        if self._is_agreed(final):
            factor = next(
                (k for k in (1, self._data_ranks) if self._is_alike(before, pooled.mean, k)), None
            )
            return replace(pooled, factor=factor, is_edited=True, was_whole=was_reduced)
        apart = (direct or self._judge(before, left, noise)).gaps
        if not was_reduced:
            return replace(pooled, unreduced=apart, was_whole=False)
        reason = "each rank changes the gradients in its own way, after they were averaged"
        line = next(iter(self.edits.lines), "")
        gaps = [replace(gap, cause="gradient-edits", reason=reason, line=line) for gap in apart]
        return replace(pooled, gaps=gaps)

    def _judge(self, found: Tensors, left: Tensors, noise: Noise) -> Judged:
        step, column, held = self.step, self._seen.precision, self._models.held
        found = {
            name: value - left[name] if name in left else value for name, value in found.items()
        }
        for name, gain in self.replay.hook_gains.items():
            is_new = name in found and name not in self.replay.unhooked
            if is_new and math.isclose(gain * self._peers.count, 1, rel_tol=0.01):
                ratio = self._peers.gather(compare.scale(found[name], self.expected[name]))[0]
                if math.isclose(ratio * gain, 1, rel_tol=0.1):
                    self.replay.unhooked.add(name)
                    self.expected[name] = self.expected[name] / gain
        factor = self._multiple(found)
        expected = {
            name: self.expected[name] * factor if factor != 1 else self.expected[name]
            for name in held
            if name in self._own and name in self.expected
        }
        # DDP and FSDP1 give zeros to a parameter that was not used.
        found = {n: found[n] for n in held if n in found and (n in expected or found[n].any())}
        expected = {n: g for n, g in expected.items() if n in found or g.any()}
        if self._peers.any(not all(value.sum().isfinite() for value in expected.values())):
            raise NotChecked(
                f"in step {step}, one process would have NaN or infinite gradients too"
            )

        def replay(nudge: Nudge) -> Tensors:
            outputs, gradients = self.replay.run(self._share * factor, nudge)
            return outputs | gradients

        def judge(measured: Mapping[str, Moved]) -> Iterator[Gap]:
            outputs = _finite(self.replay.outputs), _finite(self._outputs)
            yield from compare.gradients(step, *outputs, column, measured, "output")
            yield from compare.gradients(step, found, expected, column, measured)

        gaps = noise.settle(column, self._outputs | expected, replay, judge, self._peers.any)
        gaps = self._explained(gaps, found)
        # A narrow parameter's gradient is rounded to its dtype again, after any sum.
        wide = {n for n in expected if held[n].reduced.itemsize > 2 < held[n].parameter.itemsize}
        wide = wide if self._data_ranks > 1 else set()
        in_bf16 = {name for name in wide if held[name].computed == torch.bfloat16}
        to_be_wide = {name: gradient for name, gradient in expected.items() if name in wide}
        gaps += compare.reductions(step, found, to_be_wide, in_bf16)
        mean = found if factor == 1 else {name: value / factor for name, value in found.items()}
        return Judged(gaps, {n: g + left[n] if n in left else g for n, g in mean.items()}, factor)

    def _is_off(self, gaps: list[Gap]) -> bool:
        return self._peers.any(any(gap.is_beyond(self._seen.precision) for gap in gaps))

    def _is_agreed(self, gradients: Tensors) -> bool:
        mine = {name: compare.digest(value) for name, value in gradients.items()}
        return all(theirs == mine for theirs in self._peers.gather(mine))

    def _is_alike(self, found: Tensors, other: Tensors, factor: float = 1) -> bool:
        """But for the roundings of a sum or a scale, on every rank."""
        is_alike = all(
            compare.distance(found[name], other[name] * factor)
            <= tolerances.FLOOR[compare.precision_of(self._models.held[name].parameter.dtype)]
            if name in found and name in other
            else not (found | other)[name].any()
            for name in found | other
        )
        return not self._peers.any(not is_alike)

    def _whole(
        self, gradients: Gradients, undo_scale: bool, only: Collection[str] | None = None
    ) -> Tensors:
        """A gradient that some rank has counts as zero on the others."""
        mine = {n for n, piece in gradients.pieces.items() if piece and (only is None or n in only)}
        anyones = set().union(*self._peers.gather(mine))
        held, found = self._models.held, {}
        pieces = {n: gradients.pieces.get(n) or held[n].zeros() for n in held if n in anyones}
        for name, whole in layouts.wholes(pieces).items():
            found[name] = reference.widened(whole)
            if undo_scale and name in gradients.still_scaled and self.edits.scale != 1:
                found[name] = found[name] / self.edits.scale
        return found

    def _multiple(self, found: Tensors) -> int:
        """Ranks may be averaged or summed. Which of them is right depends on the loss."""
        found = {name: value for name, value in found.items() if name in self.expected}
        expected = {name: self.expected[name] for name in found}
        is_summed = False
        if self._data_ranks > 1 and not all(torch.equal(found[n], expected[n]) for n in found):
            ratio = reference.total_norm(found) / (reference.total_norm(expected) or math.inf)
            is_summed = abs(ratio / self._data_ranks - 1) < 0.1
        return self._data_ranks if all(self._peers.gather(is_summed)) else 1

    def _stale(self, left: Tensors, last: Tensors) -> Iterator[Gap]:
        for name, value in left.items():
            value = value * self.edits.scale
            if name in last and value.any() and compare.distance(value, last[name]) < 0.01:
                size = float(value.norm()) / (float(self.expected.get(name, value).norm()) or 1)
                yield Gap(
                    self.step,
                    "gradient",
                    name,
                    size,
                    allowed=0,
                    cause="zero-grad",
                    text="the gradients still hold those of the last step, and grow with each.",
                    reason="no zero_grad() between two steps",
                    line=self.recorded.line,
                )

    def _clipping(self, held: list[Held], found: Tensors, expected: Tensors) -> Iterator[Gap]:
        kind, line = "clipped gradient", next((clip.line for clip in self.edits.clips), "")
        was_scaled = self.edits.scale != 1 and self.edits.unclipped
        for one in (one for one in held if one.name in found and one.name in expected):
            allowed = tolerances.usual(kind, compare.precision_of(one.parameter.dtype))
            pair = {one.name: found[one.name]}, {one.name: expected[one.name]}
            reason = (
                "clipping used the norm of one rank's shard or stage, not of the whole gradient"
            )
            if was_scaled and one.name in was_scaled.still_scaled:
                reason = "gradients are clipped while still scaled. Call scaler.unscale_() first"
            for gap in compare.gradients(self.step, *pair, kind=kind):
                yield replace(gap, allowed=allowed, line=line, reason=reason)

    def _explained(self, gaps: list[Gap], found: Tensors) -> list[Gap]:
        if not self._is_off(gaps):
            return gaps
        off = [gap for gap in gaps if gap.is_beyond(self._seen.precision)]
        cause, reason = self._reason(off, self._is_agreed(found))
        if off and off[0].kind == "output":
            self._refuse_if_not_comparable()
        site = self.recorded.passes[0].site if self.recorded.passes else ""
        line = site if cause == "unreduced" else self.recorded.cleared_at or self.recorded.line
        gaps = [
            replace(gap, line=site)
            if gap.kind == "output"
            else replace(gap, reason=reason, cause=cause, line=line)
            for gap in gaps
        ]
        if self._is_split_over_tp:
            text = "ranks that split one model are given different inputs."
            reason = "tensor-parallel ranks must be given the same data: seeded by the global rank?"
            gap = Gap(self.step, "input", "the model", 1, reason=reason, text=text, line=site)
            gaps.append(replace(gap, cause="split-data"))
        return gaps

    def _refuse_if_not_comparable(self) -> None:
        seen = self._seen
        is_random = any(forward.drew_random_numbers for forward in self.recorded.passes)
        if is_random and ("TP" in seen.wrappers or "compile" in seen.features):
            raise NotChecked(
                "the output differs, but the model draws random numbers, which TP and compiled "
                "code may draw differently. Check it with dropout off"
            )
        if self._is_split_over_tp and self._models.is_called_in_parts:
            raise NotChecked("the script calls parts of a TP model. Call the whole, as model(...)")

    def _reason(self, off: list[Gap], is_agreed: bool) -> tuple[str, str]:
        """The finding's name, and what likely caused it."""
        if self.recorded.cleared_at:
            return "zero-grad", "zero_grad() ran between a backward pass and the step"
        if not is_agreed and self._models.went_round_ddp:
            return "unreduced", "the forward pass bypassed the DDP wrapper, so nothing was averaged"
        if not is_agreed and not self._seen.wrappers:
            return "unreduced", "no wrapper was seen, and the script does not average gradients"
        if not is_agreed:
            return "unreduced", "it differs from rank to rank, so it was never reduced across them"
        shares = Counter(f.stage for f in self.recorded.passes if (f.divisor or 1) > 1)
        if any(shares[f.stage] > (f.divisor or 1) for f in self.recorded.passes):
            return "", "each step of the schedule divides all gradients, those of earlier steps too"
        held = [self._models.held[gap.name] for gap in off if gap.name in self._models.held]
        if any(one.aliases and one.parameter._backward_hooks for one in held):
            return "", "FSDP2 never calls a hook from register_hook on a sharded parameter"
        return "", ""


def _finite(outputs: Tensors) -> Tensors:
    """Masked logits are infinite, and must be so in the same places."""
    return {name: value.nan_to_num(0, 1, -1) for name, value in outputs.items()}
