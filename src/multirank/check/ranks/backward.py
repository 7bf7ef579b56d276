"""Reads an autograd graph, and taps the gradients that enter a recorded forward pass.

With those, the reference needs to know nothing of the loss. Nothing is added to the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from multirank.check.ranks.forward import Forward
from multirank.oracle import layouts
from multirank.oracle.layouts import Piece
from multirank.oracle.mismatch import NotChecked

Node = Any


def nodes(tensors: Iterable[torch.Tensor]) -> list[Node]:
    """Every node that backward can reach from these, in the order in which they were made."""
    return reached(node for node in map(maker, tensors) if node is not None)


def reached(starts: Iterable[Node]) -> list[Node]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        for following, _ in waiting.pop().next_functions:
            if following is not None and following not in found:
                found.add(following)
                waiting.append(following)
    return sorted(found, key=lambda node: node._sequence_nr())


def maker(tensor: Any) -> Node | None:
    """Backward may also start from a `GradientEdge`, which stands for a tensor that was freed."""
    return tensor.grad_fn if isinstance(tensor, torch.Tensor) else tensor.node


def leaf(node: Node) -> torch.Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def owner(node: Node, passes: Sequence[Forward]) -> Forward | None:
    number = node._sequence_nr()
    return next((forward for forward in passes if number in forward.nodes), None)


def seed(tensor: torch.Tensor, gradient: torch.Tensor | None, passes: Sequence[Forward]) -> None:
    """For a backward pass that starts at an output itself, such as a loss that a model returns."""
    if (node := maker(tensor)) is not None and (forward := owner(node, passes)):
        given = torch.ones_like(tensor) if gradient is None else gradient
        _receiver(forward, node, tensor.output_nr)(layouts.piece(given))


def tap(
    graph: Sequence[Node],
    passes: Sequence[Forward],
    direct: Callable[[torch.Tensor, Forward | None], Callable[[Piece], None] | None],
) -> Iterator[Any]:
    """Yields the handles of its hooks.

    `direct` is asked about each use of a leaf, and gives a receiver for one that no replay of a
    pass will repeat, such as a weight in a penalty.
    """
    owners = {node: owner(node, passes) for node in graph}
    for node, mine in owners.items():
        if mine is None and type(node).__name__ == "CheckpointFunctionBackward":
            raise NotChecked(
                "a reentrant checkpoint outside every module hides its forward pass. "
                "Give it use_reentrant=False"
            )
        for index, (following, number) in enumerate(node.next_functions):
            receive = None
            if following is None:
                continue
            if (tensor := leaf(following)) is not None:
                receive = direct(tensor, mine)
            elif (theirs := owners[following]) is not None and theirs is not mine:
                is_output = (following._sequence_nr(), number) in theirs.edges
                # Two passes in one autocast region share the casts of their weights.
                is_shared_cast = mine is not None and not is_output
                receive = None if is_shared_cast else _receiver(theirs, following, number)
            if receive is not None:
                yield node.register_hook(functools.partial(_pass_on, receive, index))


def _receiver(forward: Forward, node: Node, number: int) -> Callable[[Piece], None]:
    if (path := forward.edges.get((node._sequence_nr(), number))) is None:
        raise NotChecked(
            f"the loss uses a tensor from inside {forward.name} (made by {node.name()}) that it "
            "neither returns nor keeps as an attribute. Return that tensor from forward"
        )
    return lambda gradient: forward.received.append((path, gradient))


@torch._dynamo.disable
def _pass_on(receive: Callable[[Piece], None], index: int, gradients: Any, _: Any) -> None:
    if gradients[index] is not None:
        receive(layouts.piece(gradients[index]))
