"""The gradients that one process would have, from what every rank recorded since the last step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from multirank.base.failure import describe
from multirank.check.ranks import backward, losses
from multirank.check.ranks.collectives import Exchange, Log
from multirank.check.ranks.edits import is_same
from multirank.check.ranks.forward import Forward
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.stages import Links
from multirank.check.scale import Term
from multirank.oracle import compare, layouts, reference
from multirank.oracle.layouts import Piece, Tensors
from multirank.oracle.mismatch import NotChecked
from multirank.oracle.noise import Nudge


@dataclass
class Recorded:
    """All that backward passes have brought since the last step."""

    passes: list[Forward] = field(default_factory=list)
    direct: list[tuple[str, Piece]] = field(default_factory=list)
    """Gradients from uses of a parameter outside its module."""
    terms: list[Term] = field(default_factory=list)
    narrowed: dict[str, torch.dtype] = field(default_factory=dict)
    backward_passes: int = 0
    line: str = ""
    """Of the last backward pass."""
    cleared_at: str = ""
    """The line of a `zero_grad` that threw some of it away."""

    def is_continued_by(self, later: Recorded) -> bool:
        """Whether that is the next micro-batch: the same code and weights, on other data."""
        if not (self.passes and later.passes):
            return False
        one, other = self.passes[0], later.passes[0]
        if one.path != other.path or one.weights.keys() != other.weights.keys():
            return False
        return all(is_same(piece, other.weights[name]) for name, piece in one.weights.items())

    def __add__(self, later: Recorded) -> Recorded:
        return Recorded(
            self.passes + later.passes,
            self.direct + later.direct,
            self.terms + later.terms,
            self.narrowed | later.narrowed,
            self.backward_passes + later.backward_passes,
            later.line,
            self.cleared_at or later.cleared_at,
        )


class Replay:
    def __init__(
        self, recorded: Recorded, peers: Peers, real: Collection[int], links: Links, log: Log
    ) -> None:
        """`real` has the ids of the run's own parameters, which a replay must never reach."""
        self._recorded, self._peers, self._real = recorded, peers, real
        self._links, self._log = links, log
        self.dtypes: set[torch.dtype] = set()
        """Those that the reference computed in."""
        self._terms: list[Term] = []
        """Of losses inside the model, which a compiled run hides."""
        self.hook_gains: dict[str, float] = {}
        """What the hooks on a parameter multiply its gradient by, if that is all that they do."""
        self.unhooked: set[str] = set()
        """Those whose hooks only make up for how the ranks share them. One process has none."""
        self.has_hooks = False
        self._trained: set[str] = set()
        self.rewritten: set[str] = set()
        """Parameters that the model itself changes as it runs."""
        self.outputs: Tensors = {}
        """The run's own, by the names under which `run` gives the reference's."""
        for number, forward in enumerate(recorded.passes):
            for path, _ in forward.received:
                whole = reference.widened(forward.outputs[path].whole)
                self.outputs[self._name(number, path)] = whole
        self.outputs |= {_sent_back(*place): found for place, found in links.sent_back.items()}

    def run(self, share: float, nudge: Nudge | None = None) -> tuple[Tensors, Tensors]:
        """This rank's outputs, and the sum of every rank's gradients times `share`."""
        outputs: Tensors = {}
        gradients: Tensors = {}
        unhooked: Tensors = {}
        for number, forward in enumerate(self._recorded.passes):
            exchanges: list[Exchange] = []
            with contextlib.ExitStack() as stack:
                stack.enter_context(_explained(forward))
                stack.enter_context(torch.enable_grad())
                with self._log.noting(exchanges):
                    parameters, made = stack.enter_context(forward.replayed(nudge or dict))
                for path, output in made.items():
                    outputs[self._name(number, path)] = reference.widened(output.detach()).clone()
                roots = [made[path] for path, _ in forward.received]
                seeds = [g.whole.to(made[p]).reshape_as(made[p]) for p, g in forward.received]
                tap = None if nudge else self._inspect(forward, parameters, roots, seeds, exchanges)
                self._hook(forward, parameters, unhooked, share / (forward.divisor or 1))
                torch.autograd.backward(roots, seeds)
                self._terms += tap.terms(forward.rows, forward.site) if tap else []
                kept = {n: value for n, value in parameters.items() if n not in forward.discarded}
                reference.add_gradients(gradients, kept, share / (forward.divisor or 1))
                for place, given in enumerate(forward.inputs):
                    if (number, place) in self._links.sent_back:
                        sent = torch.zeros_like(given) if given.grad is None else given.grad
                        outputs[_sent_back(number, place)] = reference.widened(sent)
        for name, piece in self._recorded.direct:
            gradients[name] = gradients.get(name, 0) + reference.widened(piece.whole) * share
        gradients = self._peers.add_all(gradients)
        unhooked = self._peers.add_all(unhooked) if self._peers.any(bool(unhooked)) else {}
        self._hook_whole(gradients, unhooked)
        for name in unhooked.keys() & gradients.keys() if not nudge else ():
            factor = compare.scale(gradients[name], unhooked[name])
            if factor and compare.distance(gradients[name], unhooked[name] * factor) < 0.01:
                self.hook_gains[name] = factor
        self._trained = set(gradients)
        return outputs, gradients | {name: unhooked[name] for name in self.unhooked}

    @property
    def hook_gain(self) -> float:
        """What hooks multiply every gradient by alike."""
        gains = [1.0 if n in self.unhooked else self.hook_gains.get(n, 1.0) for n in self._trained]
        return gains[0] if gains and max(gains) - min(gains) < 0.01 * abs(gains[0]) else 1.0

    def terms(self, scale: float) -> list[Term]:
        """Of this rank's loss, without what a scaler or a pipeline's schedule does to them."""
        divisor = scale * max(
            (forward.divisor or 1 for forward in self._recorded.passes), default=1
        )
        return [replace(t, total=t.total / divisor) for t in self._recorded.terms + self._terms]

    def _hook(self, forward: Forward, parameters: Tensors, unhooked: Tensors, share: float) -> None:
        """Without a wrapper, a hook after accumulation is how a script reduces gradients itself."""

        def keep(name: str, gradient: torch.Tensor) -> None:
            unhooked[name] = unhooked.get(name, 0) + reference.widened(gradient) * share

        for one in (one for one in forward.held if one.trainable):
            early, late = _own_hooks(one.parameter)
            late = late if forward.is_wrapped and not layouts.is_dtensor(one.parameter) else []
            if early or late:
                self.has_hooks = True
                parameters[one.name].register_hook(functools.partial(keep, one.name))
            for hook in early:
                parameters[one.name].register_hook(hook)
            for hook in late:
                parameters[one.name].register_post_accumulate_grad_hook(hook)

    def _hook_whole(self, gradients: Tensors, unhooked: Tensors) -> None:
        """FSDP2 calls a hook after accumulation on the reduced gradient."""
        held = {one.name: one for forward in self._recorded.passes for one in forward.held}
        for name, one in held.items():
            is_sharded = layouts.is_dtensor(one.parameter) and name in gradients
            for hook in _own_hooks(one.parameter)[1] if is_sharded else ():
                self.has_hooks, whole = True, torch.zeros_like(gradients[name])
                unhooked.setdefault(name, gradients[name])
                whole.grad = gradients[name].clone()
                hook(whole)
                gradients[name] = whole.grad

    def precision(self) -> str:
        return "bf16" if "bf16" in map(compare.precision_of, self.dtypes) else "fp32"

    def _name(self, number: int, path: str) -> str:
        return f"{path} in forward pass {number + 1}" if len(self._recorded.passes) > 1 else path

    def _inspect(
        self,
        forward: Forward,
        parameters: Tensors,
        roots: list[torch.Tensor],
        seeds: list[torch.Tensor],
        exchanges: list[Exchange],
    ) -> losses.Tap | None:
        """Returns a tap on the losses that the model itself computes."""
        self.rewritten |= {name for name, value in parameters.items() if value._version}
        graph = backward.nodes(roots)
        for node in graph:
            self.dtypes.update(metadata.dtype for metadata in node._input_metadata)
            if (leaf := backward.leaf(node)) is not None and id(leaf) in self._real:
                raise NotChecked(
                    f"{forward.name} reaches a parameter other than through its modules, as a "
                    "TorchScript module or a closure does, so no reference can be put in its place"
                )
        own = [(r.grad_fn, seed) for r, seed in zip(roots, seeds, strict=True) if r.numel() == 1]
        return losses.Tap(own, backward.reached(n for n, _ in own), exchanges) if own else None


def _own_hooks(parameter: torch.Tensor) -> list[list[Any]]:
    """Those on its gradient, and those after accumulation."""
    kinds = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return [[h for h in (kind or {}).values() if not layouts.is_wrappers_hook(h)] for kind in kinds]


def _sent_back(number: int, place: int) -> str:
    return f"backward pass {number + 1}, for the stage's input {place + 1}"


@contextlib.contextmanager
def _explained(forward: Forward) -> Iterator[None]:
    try:
        yield
    except NotChecked:
        raise
    except Exception as error:
        raise NotChecked(
            f"{forward.name} does not run on one process with whole weights. That happens where a "
            f"model is built for one rank's share, such as of the heads: {describe(error)}"
        ) from error
