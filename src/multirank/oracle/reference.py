"""What one process would compute: the same model with whole weights, unwrapped and eager.

The model is not copied. Its modules are given plain state for the length of a replay, so that
hooks and closures which refer to them, as accelerate's and peft's do, lead to the reference too.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils import checkpoint

from multirank.oracle import layouts, torchao
from multirank.oracle.layouts import Held, Tensors

State = dict[str, Any]


class ReferenceModel:
    """A model as it is now: its modes, attributes, buffers and hooks, less those of wrappers."""

    def __init__(self, model: nn.Module, held: Iterable[Held] | None = None) -> None:
        self.model = layouts.inside(model)
        self.held = list(layouts.held(model) if held is None else held)
        self._casts = layouts.casts(model)
        self.modules = dict(layouts.modules(model))
        self._states = [(module, _plain_state(module)) for module in self.modules.values()]

    def set_attributes(self, values: Mapping[nn.Module, Mapping[str, Any]]) -> None:
        for module, state in self._states:
            state.update(values.get(module, {}))

    def read_buffers_anew(self) -> None:
        for module, state in self._states:
            state["_buffers"] = _copied(vars(module))["_buffers"]

    def settings(self) -> dict[str, tuple[nn.Module, State, str]]:
        """By name, where each buffer, mode, plain tensor and float is kept, for this reference."""
        found: dict[str, tuple[nn.Module, State, str]] = {}
        weights = {(id(m), key) for one in self.held for m, key in one.places}
        for name, (module, state) in zip(self.modules, self._states, strict=True):
            plain = [k for k, v in state.items() if isinstance(v, torch.Tensor | float)]
            plain = [key for key in plain if (id(module), key) not in weights]
            buffers = [key for key, value in state["_buffers"].items() if value is not None]
            for home, keys in ((state, ["training", *plain]), (state["_buffers"], buffers)):
                found |= {f"{name}.{key}".lstrip("."): (module, home, key) for key in keys}
        return found

    @contextlib.contextmanager
    def holding(
        self, weights: Tensors, dtypes: Mapping[str, torch.dtype] | None = None
    ) -> Iterator[Tensors]:
        """Makes `self.model` the reference, and yields its parameters.

        They have their `dtypes`, or else the one in which their wrapper hands them on.
        """
        states = {id(module): _copied(state) for module, state in self._states}
        parameters = {}
        for held in self.held:
            is_uncast = torchao.is_gathered_in_float8(held.parameter)
            usual = held.parameter.dtype if is_uncast else held.computed
            dtype = (dtypes or {}).get(held.name, usual)
            value = weights[held.name].to(held.device, dtype, copy=True)
            parameters[held.name] = nn.Parameter(value, held.trainable)
            for module, attribute in held.places:
                if id(module) in states:
                    states[id(module)].pop(attribute, None)
                    states[id(module)]["_parameters"][attribute] = parameters[held.name]
        with contextlib.ExitStack() as stack:
            for module, _ in self._states:
                stack.callback(_become, module, type(module), vars(module))
                _become(module, layouts.plain_class(module), states[id(module)])
            for module, casts in self._casts:
                casts.apply(module)
            stack.enter_context(eager())
            stack.enter_context(_without_recomputing())
            yield parameters


def add_gradients(total: Tensors, parameters: Tensors, share: float) -> None:
    """Moves the gradients into `total`, which is in fp32 or wider, on the CPU."""
    for name, parameter in parameters.items():
        if parameter.grad is not None:
            gradient, parameter.grad = widened(layouts.local(parameter.grad)).mul_(share), None
            total[name] = total[name].add_(gradient) if name in total else gradient


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32))


def total_norm(gradients: Tensors, order: float = 2) -> float:
    parts = (gradient for gradient in gradients.values() if gradient.numel())
    norms = [torch.linalg.vector_norm(part, order, dtype=torch.float64) for part in parts]
    return float(torch.linalg.vector_norm(torch.stack(norms), order)) if norms else 0.0


def clipped(gradients: Tensors, max_norm: float, order: float = 2) -> Tensors:
    factor = min(1, max_norm / (total_norm(gradients, order) + 1e-6))  # torch's guard against 0
    return {name: gradient * factor for name, gradient in gradients.items()}


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Neither what was compiled earlier, nor what a library compiles as it goes."""

    def as_it_is(function: Any = None, **_: Any) -> Any:
        return as_it_is if function is None else function

    stance = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    with stance("force_eager"), mock.patch.object(torch, "compile", as_it_is):
        yield


@contextlib.contextmanager
def _without_recomputing() -> Iterator[None]:
    """Models import `checkpoint` by name, so what it calls is replaced, in both its modes."""

    def call(function: Callable[..., Any], _: bool, *args: Any) -> Any:
        return function(*args)

    def nothing_around_it(*_: Any, **__: Any) -> Iterator[None]:
        yield

    names = [n for n in vars(checkpoint) if n.startswith("_checkpoint_without_reentrant_generator")]
    replaced: dict[str, Any] = dict.fromkeys(names, nothing_around_it)
    with (
        mock.patch.object(checkpoint.CheckpointFunction, "apply", call),
        mock.patch.multiple(checkpoint, **replaced),
    ):
        yield


def _become(module: nn.Module, kind: type, state: State) -> None:
    object.__setattr__(module, "__class__", kind)
    object.__setattr__(module, "__dict__", state)


def _plain_state(module: nn.Module) -> State:
    state = _copied(vars(module))
    for name, value in state.items():
        if name.endswith("_hooks") and isinstance(value, dict):
            for key in [key for key, hook in value.items() if layouts.is_wrappers_hook(hook)]:
                del value[key]
        elif isinstance(value, torch.Tensor):
            state[name] = value.detach()  # from the graph of an earlier forward
        elif callable(value) and not isinstance(value, nn.Module):
            state[name] = getattr(value, "_torchdynamo_orig_callable", value)
    if layouts.is_wrappers_hook(state.get("forward")):
        del state["forward"]
    state["_compiled_call_impl"] = None
    state["_parameters"].pop("_flat_param", None)
    for name, child in state["_modules"].items():
        state["_modules"][name] = child if child is None else layouts.inside(child)
    return state


def _copied(state: State) -> State:
    """Deep enough that a forward pass leaves the original as it was."""
    state = {k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in state.items()}
    for name, buffer in state["_buffers"].items():
        state["_buffers"][name] = buffer if buffer is None else layouts.local(buffer)
    return state
