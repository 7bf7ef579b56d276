"""Compares the inputs, outputs and gradients of one step with those of one process."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import torch

from multirank.check import edits, losses, stages
from multirank.check.edits import Edits, Gradients
from multirank.check.models import Models
from multirank.check.peers import Peers
from multirank.check.replay import Recorded, Replay
from multirank.oracle import compare, layouts, reference, tolerances
from multirank.oracle.compare import Moved
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Tensors
from multirank.oracle.mismatch import NotChecked
from multirank.oracle.noise import Noise, Nudge
from multirank.standins import numerics

T = TypeVar("T")


class StepCheck:
    """What was recorded is replayed once, however many optimizers then take a step on it."""

    def __init__(
        self,
        step: int,
        recorded: Recorded,
        edits: Edits,
        models: Models,
        peers: Peers,
        real: Collection[int],
    ) -> None:
        self._step, self._recorded, self._edits = step, recorded, edits
        self._models, self._peers, self._seen = models, peers, models.seen
        self.gaps: list[Gap] = []
        """Those that belong to no one optimizer."""
        self._tensor_peers = self._ranks_with_one_batch()
        self._is_split_over_tp = False
        self.gaps += self._inputs()
        self._data_ranks = peers.count // max(len(self._tensor_peers), 1)
        # Where TP ranks each have a part of the batch, their gradients add up.
        self._share = (
            1 / (self._data_ranks if self._is_split_over_tp else peers.count) / edits.scale
        )
        links = stages.join(step, recorded.passes, peers)
        self.gaps += links.gaps
        self._replay = Replay(recorded, peers, real, links)
        self._outputs, self.expected = self._replay.run(self._share)
        self.rewritten = self._replay.rewritten
        own_terms = recorded.terms + self._replay.terms
        is_first = peers.rank == min(self._tensor_peers, default=peers.rank)
        everyones = peers.gather(own_terms if is_first or self._is_split_over_tp else [])
        self._terms = [term for theirs in everyones for term in theirs]
        self.gaps += losses.weighting(step, self._terms)
        is_divided = any((forward.divisor or 1) > 1 for forward in recorded.passes)
        if losses.are_undivided(own_terms, edits.scale) and not is_divided:
            self._seen.notes.add("the losses of a step's micro-batches are added, not averaged")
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

    def _digests(self) -> list[bytes]:
        return [digest for forward in self._recorded.passes for digest in forward.input_digests()]

    def _by_rank(self, mine: T) -> dict[int, T]:
        return dict(zip(self._peers.ranks, self._peers.gather(mine), strict=True))

    def _precision(self) -> str:
        held = self._models.held.values()
        floats = {dtype for dtype in self._replay.dtypes if dtype.is_floating_point}
        self._seen.features |= {str(dtype).removeprefix("torch.") for dtype in floats}
        if self._models.has_float8:
            return "float8"
        if any(one.device.type == "cuda" for one in held) and numerics.may_use_tf32():
            return "bf16"
        reduced = {compare.precision_of(one.reduced) for one in held if one.trainable}
        return "bf16" if "bf16" in reduced else self._replay.precision()

    def _inputs(self) -> Iterator[Gap]:
        mine, peers = self._digests(), self._peers
        everyones = self._by_rank((mine, min(self._tensor_peers, default=peers.rank)))
        inputs = {first: everyones[first][0] for _, first in everyones.values()}
        self._is_split_over_tp = any(own != inputs[first] for own, first in everyones.values())
        twins = [first for first, theirs in inputs.items() if theirs == mine]
        if len(twins) > 1 and mine:
            detail = f" (ranks {twins[0]} and {twins[1]} were given the same)"
            reason = "every rank trains on the same data: no DistributedSampler, or one seed?"
            yield Gap(self._step, "input", "the model", 1, detail, reason=reason)
        elif peers.count > 1:
            yield Gap(self._step, "input", "the model", 0)

    def compare(self, held: list[Held], fused: bool, noise: Noise, last: Tensors) -> Iterator[Gap]:
        """For one optimizer's parameters. `last` holds their gradients at its previous step."""
        step, column, own = self._step, self._seen.precision, {one.name for one in held}
        now, unclipped = self._edits.read(held), self._edits.unclipped
        if self._peers.anywhere(unclipped is not None):  # a script may clip on one rank, for a log
            unclipped = unclipped or self._edits.read(self._models.held.values())
        final = self._whole(now, undo_scale=fused)
        everything = self._whole(unclipped, undo_scale=True) if unclipped else final
        factor = self._factor_allowed(everything, own)
        if factor == 1 < self._data_ranks and losses.are_divided(self._terms, self._edits.scale):
            self._seen.notes.add(
                f"each rank's loss is 1/{self._data_ranks} of a mean in some step, and the ranks "
                "are averaged too: divided once too often?"
            )
        expected = {
            n: self.expected[n] * factor
            for n in self._models.held
            if n in own and n in self.expected
        }
        # DDP and FSDP1 give zeros to a parameter that was not used.
        found = {n: g for n, g in everything.items() if n in own and (n in expected or g.any())}
        expected = {n: g for n, g in expected.items() if n in found or g.any()}
        if self._peers.any(not all(value.sum().isfinite() for value in expected.values())):
            raise NotChecked(
                f"in step {step}, one process would have NaN or infinite gradients too"
            )

        def replay(nudge: Nudge) -> Tensors:
            outputs, gradients = self._replay.run(self._share * factor, nudge)
            return outputs | gradients

        def judge(measured: Mapping[str, Moved]) -> Iterator[Gap]:
            outputs = _finite(self._replay.outputs), _finite(self._outputs)
            yield from compare.gradients(step, *outputs, column, measured, "output")
            yield from compare.gradients(step, found, expected, column, measured)

        gaps = noise.settle(column, self._outputs | expected, replay, judge, self._peers.any)
        yield from self._explained(gaps, found, expected, last)
        if unclipped:
            yield from self._clipping(held, final, self._edits.clipped(everything, self._peers))
        wide = {one.name for one in held if compare.precision_of(one.reduced) == "fp32"}
        in_bf16 = {one.name for one in held if one.computed == torch.bfloat16}
        to_be_wide = {name: gradient for name, gradient in expected.items() if name in wide}
        yield from compare.reductions(step, found, to_be_wide, in_bf16)
        last.update(final)

    def _whole(self, gradients: Gradients, undo_scale: bool) -> Tensors:
        """A gradient that some rank has counts as zero on the others."""
        mine = {name for name, piece in gradients.pieces.items() if piece is not None}
        anyones = set().union(*self._peers.gather(mine))
        held, found = self._models.held, {}
        pieces = {
            n: piece or held[n].zeros() for n, piece in gradients.pieces.items() if n in anyones
        }
        for name, whole in layouts.wholes(pieces).items():
            found[name] = reference.widened(whole)
            if undo_scale and name in gradients.still_scaled and self._edits.scale != 1:
                found[name] = found[name] / self._edits.scale
        return found

    def _factor_allowed(self, found: Tensors, own: set[str]) -> float:
        """Two ways in which sound gradients are a multiple of the mean over ranks."""
        found = {name: value for name, value in found.items() if name in own & self.expected.keys()}
        expected = {name: self.expected[name] for name in found}
        if not self._peers.any(not all(torch.equal(found[n], expected[n]) for n in found)):
            return 1
        norm, factor = reference.total_norm(expected), 1.0
        ratio = reference.total_norm(found) / norm if norm else 1
        if abs(ratio / self._data_ranks - 1) < 0.1:
            factor = self._data_ranks if losses.are_shares(self._terms, self._edits.scale) else 1
        elif ratio < 1 and not self._edits.clips:
            is_bf16 = any(self._models.held[name].parameter.element_size() < 4 for name in own)
            if limit := edits.limit_of_own_clipping(found, expected, 0.004 if is_bf16 else 1e-4):
                self._seen.features.add(f"clipping by the script's own code, to {limit:g}")
                factor = limit / norm
        return self._peers.gather(factor)[0]

    def _clipping(self, held: list[Held], found: Tensors, expected: Tensors) -> Iterator[Gap]:
        kind = "clipped gradient"
        for one in (one for one in held if one.name in found and one.name in expected):
            allowed = tolerances.usual(kind, compare.precision_of(one.parameter.dtype))
            pair = {one.name: found[one.name]}, {one.name: expected[one.name]}
            for gap in compare.gradients(self._step, *pair, kind=kind):
                yield dataclasses.replace(gap, allowed=allowed)

    def _explained(
        self, gaps: list[Gap], found: Tensors, expected: Tensors, last: Tensors
    ) -> list[Gap]:
        off = [gap for gap in gaps if gap.is_beyond(self._seen.precision)]
        if not off:
            return gaps
        if off[0].kind == "output":
            self._refuse_if_not_comparable()
        if self._is_split_over_tp:
            detail = " (they differ between ranks that split one model)"
            reason = "tensor-parallel ranks must be given the same data: seeded by the global rank?"
            return [Gap(self._step, "input", "the model", 1, detail, reason=reason), *gaps]
        reason = self._reason(off[0], found, expected, last)
        return [dataclasses.replace(g, reason=reason) if g.kind != "output" else g for g in gaps]

    def _refuse_if_not_comparable(self) -> None:
        seen = self._seen
        is_random = any(forward.drew_random_numbers for forward in self._recorded.passes)
        if is_random and ("TP" in seen.wrappers or "compile" in seen.features):
            raise NotChecked(
                "the output differs, but the model draws random numbers, which TP and compiled "
                "code may draw differently. Check it with dropout off"
            )
        if self._is_split_over_tp and self._models.is_called_in_parts:
            raise NotChecked("the script calls parts of a TP model. Call the whole, as model(...)")

    def _reason(self, first: Gap, found: Tensors, expected: Tensors, last: Tensors) -> str:
        name = first.name
        if name in last.keys() & found.keys() & expected.keys():
            without_last = compare.distance(found[name] - last[name], expected[name])
            if without_last < first.size / 4:
                return "it still holds the last step's gradient: no zero_grad()?"
        if name in self._models.held and self._models.held[name].parameter._backward_hooks:
            return (
                "a hook on this parameter changes its gradient, and the reference has no such hook"
            )
        shares = Counter(f.stage for f in self._recorded.passes if (f.divisor or 1) > 1)
        if any(shares[f.stage] > (f.divisor or 1) for f in self._recorded.passes):
            return "each step of the schedule divides all gradients, those of earlier steps too"
        if self._models.went_round_ddp:
            return "the forward pass bypassed the DDP wrapper, so nothing was averaged"
        if self._recorded.was_cleared:
            return "zero_grad() ran between a backward pass and the step, and threw it away"
        if not self._seen.wrappers and self._peers.count > 1 and abs((first.factor or 0) - 1) < 0.9:
            return "no wrapper was seen: is the model in DDP or FSDP, or are gradients averaged?"
        return ""


def _finite(outputs: Tensors) -> Tensors:
    """Masked logits are infinite, and must be so in the same places."""
    return {name: value.nan_to_num(0, 1, -1) for name, value in outputs.items()}
