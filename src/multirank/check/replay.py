"""The gradients that one process would have, from what every rank recorded since the last step."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch

from multirank.base.failure import describe
from multirank.check import backward, losses
from multirank.check.forward import Forward
from multirank.check.losses import Term
from multirank.check.peers import Peers
from multirank.check.stages import Links
from multirank.oracle import compare, reference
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
    was_cleared: bool = False
    """Whether `zero_grad` threw some of it away."""

    def is_part_of_a_mean(self, scale: float) -> bool:
        """Whether its losses were divided, as those of micro-batches are."""
        returned = (piece.local for forward in self.passes for _, piece in forward.received)
        weights = [*(t.total for t in self.terms), *(float(g) for g in returned if not g.dim())]
        return bool(weights) and max(weights) < 0.75 * scale

    def __add__(self, later: Recorded) -> Recorded:
        return Recorded(
            self.passes + later.passes,
            self.direct + later.direct,
            self.terms + later.terms,
            self.narrowed | later.narrowed,
            self.backward_passes + later.backward_passes,
            self.was_cleared or later.was_cleared,
        )


class Replay:
    def __init__(
        self, recorded: Recorded, peers: Peers, real: Collection[int], links: Links
    ) -> None:
        """`real` has the ids of the run's own parameters, which a replay must never reach."""
        self._recorded, self._peers, self._real = recorded, peers, real
        self._links = links
        self.dtypes: set[torch.dtype] = set()
        """Those that the reference computed in."""
        self.terms: list[Term] = []
        """Of losses inside the model, which a compiled run hides."""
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
        for number, forward in enumerate(self._recorded.passes):
            replayed = forward.replayed(nudge or dict)
            with _explained(forward), torch.enable_grad(), replayed as (parameters, made):
                if nudge is None:
                    self._inspect(forward, made)
                    self.rewritten |= {n for n, value in parameters.items() if value._version}
                for path, output in made.items():
                    outputs[self._name(number, path)] = reference.widened(output.detach()).clone()
                torch.autograd.backward(
                    [made[path] for path, _ in forward.received],
                    [g.whole.to(made[path]).reshape_as(made[path]) for path, g in forward.received],
                )
                kept = {n: value for n, value in parameters.items() if n not in forward.discarded}
                reference.add_gradients(gradients, kept, share / (forward.divisor or 1))
                for place, given in enumerate(forward.inputs):
                    if (number, place) in self._links.sent_back:
                        sent = torch.zeros_like(given) if given.grad is None else given.grad
                        outputs[_sent_back(number, place)] = reference.widened(sent)
        for name, piece in self._recorded.direct:
            gradients[name] = gradients.get(name, 0) + reference.widened(piece.whole) * share
        return outputs, self._peers.add_all(gradients)

    def precision(self) -> str:
        return "bf16" if "bf16" in map(compare.precision_of, self.dtypes) else "fp32"

    def _name(self, number: int, path: str) -> str:
        return f"{path} in forward pass {number + 1}" if len(self._recorded.passes) > 1 else path

    def _inspect(self, forward: Forward, outputs: Tensors) -> None:
        graph = backward.nodes(outputs.values())
        losses.tap(graph, self.terms, f"{forward.name} {forward.site}")
        for node in graph:
            self.dtypes.update(metadata.dtype for metadata in node._input_metadata)
            if (leaf := backward.leaf(node)) is not None and id(leaf) in self._real:
                raise NotChecked(
                    f"{forward.name} reaches a parameter other than through its modules, as a "
                    "TorchScript module or a closure does, so no reference can be put in its place"
                )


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
