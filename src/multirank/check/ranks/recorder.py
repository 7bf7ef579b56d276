"""Keeps what a run has done since its last step."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from multirank.check.checked import Seen
from multirank.check.ranks import backward, lines, losses, sameness
from multirank.check.ranks.collectives import Exchange, Log
from multirank.check.ranks.edits import Clip, Edits
from multirank.check.ranks.forward import Forward
from multirank.check.ranks.models import Models
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.replay import Recorded
from multirank.check.ranks.updates import is_container, parameters_of
from multirank.check.ranks.wrapping import Wrapping
from multirank.oracle import compare, layouts
from multirank.oracle.layouts import Held, Piece, fsdp2
from multirank.oracle.mismatch import NotChecked

# Forward passes that no backward has reached, as in an evaluation that leaves gradients on.
_MOST_WAITING = 256
# So many times the steps may go by, while an optimizer that steps less often catches up.
_PATIENCE = 10


@dataclass
class Recorder:
    """Needs no collective, so ranks may differ in what they do between two steps."""

    seen: Seen
    log: Log
    writes: lines.Writes = field(default_factory=lines.Writes)
    is_locating: bool = False
    draws_random_numbers: bool = False
    frozen: dict[str, tuple[str, sameness.Frozen]] = field(default_factory=dict)
    """The networks that have run without being trained, with the line that first called each."""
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
    _exchanges: list[Exchange] = field(default_factory=list)
    _running: Forward | None = None
    _peers: Peers | None = None
    _roots: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)

    def __post_init__(self) -> None:
        self.models = Models(self.seen)

    def optimized(self) -> set[int]:
        return {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}

    def held(self, parameters: Iterable[torch.Tensor]) -> list[Held]:
        wanted = {id(parameter) for parameter in parameters}
        return [one for one in self.models.held.values() if id(one.parameter) in wanted]

    def key(self, optimizer: Optimizer) -> str:
        """The same for an optimizer that takes its place, and in another run of the script."""
        held = self.held(parameters_of(optimizer))
        return f"{held[0].name} and {len(held) - 1} more" if held else type(optimizer).__name__

    def stepping(self) -> list[Optimizer]:
        """The optimizers of a model that has run, less those that only hold or serve others."""
        optimizers = [one for one in self.optimizers if not is_container(one)]
        inner = {id(part) for optimizer in optimizers for part in vars(optimizer).values()}
        return [o for o in optimizers if id(o) not in inner and self.held(parameters_of(o))]

    def is_done(self, taken: Mapping[str, int], wanted: int) -> bool:
        counts = [taken.get(self.key(optimizer), 0) for optimizer in self.stepping()]
        return min(counts, default=wanted) >= wanted or max(taken.values()) >= wanted * _PATIENCE

    def peers(self) -> Peers:
        """All ranks must first ask together."""
        self._peers = self._peers or Peers(tuple(sorted(self.stages.values())))
        return self._peers

    def reached(self) -> list[Forward]:
        return [forward for forward in self._passes if forward.received]

    def note_exchanges(self, is_outside_models: bool) -> None:
        self.log.exchanges = self._exchanges if is_outside_models else None

    def used(self, module: nn.Module) -> None:
        """A forward pass that trains nothing."""
        known, optimized = {id(o.parameter) for o in self.models.held.values()}, self.optimized()
        name = layouts.plain_class(layouts.inside(module)).__name__
        key = f"the {name} at {(line := lines.here()).partition(': ')[0]}"
        if key not in self.frozen and not {*map(id, module.parameters())} & (known | optimized):
            self.frozen[key] = line, sameness.frozen(module)

    def buffers_were_synced(self) -> None:
        if forward := self._running:
            before = sameness.kept(forward, is_first=False)
            forward.reference.read_buffers_anew()
            now = sameness.kept(forward, is_first=False)
            own = {name: value for name, value in before.items() if torch.is_tensor(value)}
            forward.unsynced = {n: v for n, v in own.items() if not torch.equal(v, now[n])}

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
        self._running = forward
        return forward

    def end_forward(self, forward: Forward, result: Any) -> None:
        self._running = None
        forward.finish(result)
        if forward.drew_random_numbers:
            self.draws_random_numbers = True
            self.seen.features.add("dropout")
        idle = [other for other in self._passes if not other.received][:-_MOST_WAITING]
        self._passes = [*(other for other in self._passes if other not in idle), forward]

    @contextlib.contextmanager
    def backward(self, tensors: Sequence[torch.Tensor], gradients: Sequence[Any]) -> Iterator[None]:
        held = self.models.held.values()
        if self.recorded.backward_passes and (raw := self.edits.raw):
            self.zero_grad(o.parameter for o in held if _was_cleared(o, raw.pieces.get(o.name)))
        if not self.recorded.backward_passes:
            self.edits = Edits(self.scale)
            self.edits.left = self.edits.read(o for o in held if _has_gradient(o))
        self.recorded.backward_passes += 1
        self.recorded.line = lines.here()
        graph, roots = backward.nodes(tensors), []
        for tensor, gradient in zip(tensors, gradients, strict=True):
            backward.seed(tensor, gradient, self._passes)
            if node := backward.maker(tensor):
                roots.append((node, torch.ones_like(tensor) if gradient is None else gradient))
        owners = {node: backward.owner(node, self._passes) for node in graph}
        is_staged = bool(self.stages) and any(owners[node] for node, _ in roots)
        loss = losses.Tap(
            [] if is_staged else roots, graph, self._exchanges, lambda n: bool(owners[n])
        )
        with contextlib.ExitStack() as stack:
            for handle in (*backward.tap(graph, self._passes, self._direct_uses()), *loss.handles):
                stack.enter_context(handle)
            narrowed = [stack.enter_context(fsdp2.narrow_reductions(r)) for r in self._roots]
            yield
        for found in narrowed:
            self.recorded.narrowed |= found
        rows = next((forward.rows for forward in reversed(self.reached())), 0)
        self.recorded.terms += loss.terms(rows, self.recorded.line)
        self._exchanges.clear()
        self.backward_ended()

    def backward_ended(self) -> None:
        edits, held = self.edits, list(self.models.held.values())
        edits.raw, edits.random_state = edits.read(held), torch.get_rng_state()
        edits.lines = self.writes.start(lambda: [one.parameter.grad for one in held])
        trained = [one for one in held if one.trainable and one.name in self._weights]
        pairs = {one.name: (one.weight().local, self._weights[one.name].local) for one in trained}
        edits.overwritten = {
            name: compare.distance(now, then) if now.shape == then.shape else 0.0
            for name, (now, then) in pairs.items()
        }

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
        clip.line = lines.here()
        self.edits.add_clip(clip, self.models.held.values())

    def zero_grad(self, parameters: Iterable[torch.Tensor]) -> None:
        names, optimized = {one.name for one in self.held(parameters)}, self.optimized()
        reached = self.reached()
        if left := self.edits.left:
            left.pieces = {name: piece for name, piece in left.pieces.items() if name not in names}
        trained = {
            o.name for forward in reached for o in forward.held if id(o.parameter) in optimized
        }
        if not names & trained:
            return
        if trained - names:  # they were for another optimizer, as in a GAN
            for forward in reached:
                forward.discarded |= names
            return
        self.recorded.cleared_at = lines.here()
        self.edits.raw = None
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
        if cleared and self.seen.steps and cleared.is_continued_by(recorded):
            return cleared + recorded
        if cleared and self.seen.steps:
            self.seen.notes.add(f"a backward pass is thrown away, at {cleared.cleared_at}")
        return recorded

    def _take_new(self) -> Recorded:
        recorded, self.recorded, self._weights = self.recorded, Recorded(), {}
        recorded.passes = self.reached()
        self._passes = [forward for forward in self._passes if not forward.received]
        return recorded


def _has_gradient(one: Held) -> bool:
    return one.parameter.grad is not None and bool(layouts.local(one.parameter.grad).any())


def _was_cleared(one: Held, after_backward: Piece | None) -> bool:
    """By the script's own code, since the last backward pass."""
    return bool(after_backward and one.parameter.grad is None)
