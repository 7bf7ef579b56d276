"""One forward pass of an outermost module: recorded as it runs, and replayed on the reference."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from multirank.check.ranks import lines, trees
from multirank.oracle import compare, layouts, reference
from multirank.oracle.layouts import Held, Piece, Tensors
from multirank.oracle.mismatch import NotChecked

Edge = tuple[int, int]
"""Where a tensor comes from: the sequence number of an autograd node, and which of its outputs."""


@dataclass
class _Input(Piece):
    requires_grad: bool = False


class Forward:
    def __init__(
        self,
        name: str,
        module: nn.Module,
        held: list[Held],
        weights: dict[str, Piece],
        arguments: tuple[Any, Any],
    ) -> None:
        self.name, self.held, self.weights = name, held, weights
        self.device: torch.device = held[0].device
        self.outputs: dict[str, Piece] = {}
        self.edges: dict[Edge, str] = {}
        self.received: list[tuple[str, Piece]] = []
        """Each gradient that backward has brought to an output from outside this pass."""
        self.discarded: set[str] = set()
        """Parameters whose gradients from this pass were meant for no optimizer."""
        self.partial: set[str] = set()
        """Outputs of whose gradient each TP rank has a part."""
        self.stage: int | None = None
        """Its place in a pipeline."""
        self.divisor: int | None = None
        """By which the pipeline's schedule has divided its gradients."""
        self.inputs: list[torch.Tensor] = []
        """Of the last replay."""
        self.is_wrapped = bool(layouts.wrappers(module))
        self.reference = reference.ReferenceModel(module, held)
        self._arguments = trees.mapped(arguments, _recorded)
        self._random = RandomState.of(self.device)
        kind = self.device.type
        self._autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        self.nodes = range(torch.autograd._get_sequence_nr(), 0)
        """The sequence numbers of the autograd nodes that it made."""
        self.drew_random_numbers = False
        self.site, self.path = lines.here(), lines.path()
        self.rows = rows(arguments)
        self.inner_outputs: dict[str, Piece] = {}
        """Of its modules, where they are asked for."""
        self.unsynced: Tensors = {}
        """This rank's own buffers, which DDP has replaced with those of the first."""
        self._hooked: dict[str, tuple[torch.Tensor, set[int]]] = {}

    def finish(self, result: Any) -> None:
        self.nodes = range(self.nodes.start, torch.autograd._get_sequence_nr())
        self.drew_random_numbers = not self._random.is_current()
        for path, tensor in self._outputs(result).items():
            if (edge := _edge(tensor)) in self.edges or edge[0] not in self.nodes:
                continue
            if type(tensor) is torch.Tensor and not tensor.untyped_storage().size():
                continue  # a view of a weight that FSDP has freed
            self.outputs[path], self.edges[edge] = layouts.piece(tensor), path
            self._hooked[path] = tensor, set(tensor._backward_hooks or ())
            # An in-place operation on a view sends the gradient to its base.
            base = tensor._base
            is_all_of_it = base is not None and base.numel() == tensor.numel()
            if is_all_of_it and base.grad_fn and base.is_contiguous() and tensor.is_contiguous():
                self.edges.setdefault(_edge(base), path)

    def input_digests(self) -> list[bytes]:
        return [compare.digest(piece.whole) for _, piece in trees.tensors(self._arguments)]

    @contextlib.contextmanager
    def replayed(
        self, nudge: Callable[[Tensors], Tensors], before: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Yields the reference's parameters, and those of its outputs that received a gradient."""
        weights = nudge(layouts.wholes(self.weights))
        self.inputs = []
        args, kwargs = trees.mapped(self._arguments, self._as_input)
        enabled, dtype = self._autocast
        with self.reference.holding(weights) as parameters, self._random.restored():
            before()
            with torch.autocast(self.device.type, dtype, enabled):
                outputs = self._outputs(self.reference.model(*args, **kwargs))
            wanted = dict.fromkeys(path for path, _ in self.received)
            for path in wanted:
                if path in outputs:
                    _allow_backward(outputs[path])
                    outputs[path] = self._own_part(outputs[path], path)
                if path not in outputs or outputs[path].shape != self.outputs[path].whole.shape:
                    raise NotChecked(
                        f"{path} has another shape on one process, or is missing there. An output "
                        "that is split unevenly, or in two ways, can be followed as a DTensor "
                        "(use_local_output=False), and not as a plain tensor"
                    )
                tensor, at_first = self._hooked[path]
                for key, hook in (tensor._backward_hooks or {}).items():
                    if key not in at_first and not layouts.is_wrappers_hook(hook):
                        outputs[path].register_hook(hook)
            yield parameters, {path: outputs[path] for path in wanted}

    def _own_part(self, output: torch.Tensor, path: str) -> torch.Tensor:
        """Of an output that TP leaves split as a plain tensor, or whose gradient it does."""
        peers = max((one.tensor_peers for one in self.held), key=len)
        shape = self.outputs[path].whole.shape
        split = [dim for dim, size in enumerate(shape[: output.dim()]) if size != output.size(dim)]
        if len(split) == 1 and output.size(split[0]) == shape[split[0]] * len(peers):
            output = output.chunk(len(peers), split[0])[peers.index(torch.distributed.get_rank())]
        elif path not in self.partial:
            return output
        part = output.view_as(output)
        # The ranks' replays are averaged, and these parts must add up.
        part.register_hook(lambda gradient: gradient * len(peers))
        return part

    def _as_input(self, piece: _Input) -> torch.Tensor:
        device = self.device if self.is_wrapped else piece.local.device
        self.inputs.append(piece.whole.detach().to(device).requires_grad_(piece.requires_grad))
        return self.inputs[-1].clone()

    def _outputs(self, result: Any) -> Tensors:
        """What it returned, and what it left on its modules, as a router does with its loss."""
        found = dict(trees.tensors(result, f"{self.name}()"))
        for name, module in layouts.modules(self.reference.model):
            for key, value in vars(module).items():
                if isinstance(value, torch.Tensor | list | dict) and not key.startswith("_"):
                    found |= trees.tensors(value, f"{name}.{key}", depth=1)
        return {path: tensor for path, tensor in found.items() if tensor.grad_fn is not None}


def _allow_backward(output: torch.Tensor) -> None:
    """Lightning puts a hook on it that refuses any backward pass but its own."""
    for key, hook in list((output._backward_hooks or {}).items()):
        if "lightning" in str(getattr(getattr(hook, "func", hook), "__module__", "")):
            del output._backward_hooks[key]


def rows(arguments: Any) -> int:
    """The size of the batch."""
    return next((len(tensor) for _, tensor in trees.tensors(arguments) if tensor.dim()), 0)


def _edge(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn._sequence_nr(), tensor.output_nr


def _recorded(tensor: torch.Tensor) -> _Input:
    return _Input(**vars(layouts.piece(tensor)), requires_grad=tensor.requires_grad)


@dataclass(frozen=True)
class RandomState:
    device: torch.device
    of_torch: list[torch.Tensor]
    of_python: Any
    of_numpy: Any

    @classmethod
    def of(cls, device: torch.device) -> RandomState:
        states = [torch.get_rng_state()]
        states += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        numpy = sys.modules.get("numpy.random")
        return cls(device, states, random.getstate(), numpy and numpy.get_state())

    def is_current(self) -> bool:
        return all(map(torch.equal, self.of_torch, self.of(self.device).of_torch))

    def _restore(self) -> None:
        torch.set_rng_state(self.of_torch[0])
        for state in self.of_torch[1:]:
            torch.cuda.set_rng_state(state, self.device)
        random.setstate(self.of_python)
        if self.of_numpy:
            sys.modules["numpy.random"].set_state(self.of_numpy)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        current = self.of(self.device)
        self._restore()
        try:
            yield
        finally:
            current._restore()
