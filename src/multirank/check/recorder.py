"""Keeps what a run has done since its last step."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from multirank.check import backward, losses
from multirank.check.checked import Seen
from multirank.check.edits import Clip, Edits
from multirank.check.forward import Forward, calling_line
from multirank.check.models import Models
from multirank.check.replay import Recorded
from multirank.check.updates import parameters_of
from multirank.check.wrapping import Wrapping
from multirank.oracle import layouts
from multirank.oracle.layouts import Held, Piece, fsdp2
from multirank.oracle.mismatch import NotChecked

# Forward passes that no backward has reached, as in an evaluation that leaves gradients on.
_MOST_WAITING = 256


@dataclass
class Recorder:
    """Needs no collective, so ranks may differ in what they do between two steps."""

    seen: Seen
    models: Models = field(init=False)
    wrapping: Wrapping = field(default_factory=Wrapping)
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)
    recorded: Recorded = field(default_factory=Recorded)
    edits: Edits = field(default_factory=Edits)
    scale: float = 1.0
    """By which a GradScaler has multiplied the loss."""
    stages: dict[int, int] = field(default_factory=dict)
    """The place in a pipeline of each module that is a stage, by the module's id."""
    _weights: dict[str, Piece] = field(default_factory=dict)
    _cleared: Recorded | None = None
    _passes: list[Forward] = field(default_factory=list)
    _roots: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)

    def __post_init__(self) -> None:
        self.models = Models(self.seen)

    def optimized(self) -> set[int]:
        return {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}

    def held(self, parameters: Iterable[torch.Tensor]) -> list[Held]:
        wanted = {id(parameter) for parameter in parameters}
        return [one for one in self.models.held.values() if id(one.parameter) in wanted]

    def begin_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Forward:
        held = self.models.called(module)
        self.wrapping.weigh(held)
        self._roots.add(module)
        for one in held:
            # Once gradients have begun to add up, the weights must stay as they are.
            if one.name not in self._weights or not self.recorded.backward_passes:
                self._weights[one.name] = one.weight()
        name = layouts.plain_class(layouts.inside(module)).__name__
        weights = {one.name: self._weights[one.name] for one in held}
        forward = Forward(name, module, held, weights, (args, kwargs))
        forward.stage = self.stages.get(id(module))
        forward.reference.set_attributes(self.models.undivided_sizes())
        return forward

    def end_forward(self, forward: Forward, result: Any) -> None:
        forward.finish(result)
        if forward.drew_random_numbers:
            self.seen.features.add("dropout")
        idle = [other for other in self._passes if not other.received][:-_MOST_WAITING]
        self._passes = [*(other for other in self._passes if other not in idle), forward]

    @contextlib.contextmanager
    def backward(self, tensors: Sequence[torch.Tensor], gradients: Sequence[Any]) -> Iterator[None]:
        if not self.recorded.backward_passes:
            self.edits = Edits(self.scale)
        self.recorded.backward_passes += 1
        graph = backward.nodes(tensors)
        outside = [node for node in graph if backward.owner(node, self._passes) is None]
        for tensor, gradient in zip(tensors, gradients, strict=True):
            backward.seed(tensor, gradient, self._passes)
        with contextlib.ExitStack() as stack:
            for handle in backward.tap(graph, self._passes, self._direct_uses()):
                stack.enter_context(handle)
            for handle in losses.tap(outside, self.recorded.terms, calling_line()):
                stack.enter_context(handle)
            narrowed = [stack.enter_context(fsdp2.narrow_reductions(r)) for r in self._roots]
            yield
        for found in narrowed:
            self.recorded.narrowed |= found

    def _direct_uses(self) -> Callable[[torch.Tensor, Forward | None], Any]:
        optimized = self.optimized()
        # Read anew, as FSDP2 makes its whole parameters in the first forward pass.
        aliases = {
            (id(owner), attribute): one.aliases
            for root in self._roots
            if self.seen.wrappers & {"FSDP2", "HSDP"}
            for one in layouts.held(root)
            for owner, attribute in one.places
        }
        by_leaf = {id(one.parameter): one for one in self.models.held.values()}
        for one in self.models.held.values():
            for owner, attribute in one.places:
                by_leaf |= {id(alias): one for alias in aliases.get((id(owner), attribute), ())}

        def receiver(leaf: torch.Tensor, user: Forward | None) -> Callable[[Piece], None] | None:
            if id(leaf) not in by_leaf and id(leaf) in optimized:
                by_leaf[id(leaf)] = self.models.loose(leaf)
            if (one := by_leaf.get(id(leaf))) is None or (user and one.name in user.weights):
                return None
            self.seen.not_compared.add("what the loss itself adds to a parameter's gradient")
            return lambda gradient: self.recorded.direct.append((one.name, gradient))

        return receiver

    def divided(self, stage: int, divisor: int) -> None:
        """A schedule ends its step so. It means the micro-batches of that step, and no others."""
        for forward in self._passes:
            if forward.stage == stage and forward.received and forward.divisor is None:
                forward.divisor = divisor

    def differentiated(self, tensors: Sequence[torch.Tensor]) -> None:
        """`torch.autograd.grad` has made a graph of a backward pass."""
        if any(backward.owner(node, self._passes) for node in backward.nodes(tensors)):
            raise NotChecked("the loss holds a gradient of the model, as a gradient penalty does")

    def clip(self, parameters: Sequence[torch.Tensor], *how: Any) -> None:
        self.seen.features.add("clipping")
        clip = Clip({one.name for one in self.held(parameters)}, *how)
        self.edits.add_clip(clip, self.models.held.values())

    def zero_grad(self, parameters: Iterable[torch.Tensor]) -> None:
        names, optimized = {one.name for one in self.held(parameters)}, self.optimized()
        reached = [forward for forward in self._passes if forward.received]
        trained = {
            o.name for forward in reached for o in forward.held if id(o.parameter) in optimized
        }
        if not names & trained:
            return
        if trained - names:  # they were for another optimizer, as in a GAN
            for forward in reached:
                forward.discarded |= names
            return
        self.recorded.was_cleared = True
        self._cleared = self.take()

    def take(self) -> Recorded | None:
        """None if there has been no backward pass.

        What was cleared is left out if it was a pass of its own, such as a warm-up or one that
        makes an adversarial input. It stays if it was all there is, or one of the micro-batches.
        """
        cleared, self._cleared = self._cleared, None
        if not self.recorded.backward_passes:
            return cleared
        recorded = self._take_new()
        if cleared and self.seen.steps and cleared.is_part_of_a_mean(self.scale):
            return cleared + recorded
        if cleared and self.seen.steps:
            self.seen.notes.add("zero_grad() throws a backward pass away before the step")
        return recorded

    def _take_new(self) -> Recorded:
        recorded, self.recorded, self._weights = self.recorded, Recorded(), {}
        recorded.passes = [forward for forward in self._passes if forward.received]
        self._passes = [forward for forward in self._passes if not forward.received]
        return recorded
