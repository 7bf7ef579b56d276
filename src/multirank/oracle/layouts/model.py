"""Sees through any mix of wrappers to the model that one process would train."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

from multirank.oracle.layouts import ddp, dtensor, fsdp1, fsdp2
from multirank.oracle.layouts.pieces import Casts, Held, Place

# The modules whose hooks, or functions in place of `forward`, split a model.
_PARALLEL_HOOKS = (
    "torch.distributed.",
    "transformers.integrations.tensor_parallel",
    "transformers.distributed",
)
# FSDP1 keeps batch norms out of mixed precision with these, and one process would need them too.
_PRECISION_HOOKS = "_override_module_mixed_precision"


def inside(module: nn.Module) -> nn.Module:
    """The module itself, or the one that it wraps, however deep."""
    wrappers = OptimizedModule | ActivationWrapper
    while isinstance(module, wrappers) or ddp.is_wrapper(module) or fsdp1.is_wrapper(module):
        module = next(module.children())
    return module


def modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, by the name that it had before anything was wrapped."""
    seen: set[int] = set()
    waiting = [("", model)]
    while waiting:
        name, module = waiting.pop()
        if id(module := inside(module)) not in seen:
            seen.add(id(module))
            yield name, module
            children = [(_join(name, own), child) for own, child in module.named_children()]
            waiting += reversed(children)


def held(model: nn.Module) -> list[Held]:
    """Each parameter once, tied or not, in the order of `modules`."""
    wrapped: dict[int, dict[str, Held]] = {}
    for one in _held_by_fsdp(model):
        for owner, attribute in one.places:
            wrapped.setdefault(id(inside(owner)), {})[attribute] = one
    found: dict[tuple[int, int], Held] = {}
    for name, module in modules(model):
        own = wrapped.get(id(module), {})
        for attribute in dict.fromkeys([*module._parameters, *own]):
            parameter = module._parameters.get(attribute)
            if attribute not in own and (parameter is None or attribute == "_flat_param"):
                continue
            one = own.get(attribute) or dtensor.hold(parameter, [])
            is_flat = hasattr(one.parameter, "_param_infos")
            one = found.setdefault((id(one.parameter), id(one) if is_flat else 0), one)
            one.name = one.name or _join(name, attribute)
            place: Place = (module, attribute)
            one.places = [*(other for other in one.places if other != place), place]
    for wrapper in filter(ddp.is_wrapper, model.modules()):
        for one in found.values():
            one.reduced = ddp.reduced_in(wrapper) or one.reduced
    return list(found.values())


def _held_by_fsdp(model: nn.Module) -> Iterator[Held]:
    for module in model.modules():
        if fsdp1.is_wrapper(module):
            yield from fsdp1.held(module)
        elif fsdp2.is_sharded(module):
            yield from fsdp2.held(module)


def casts(model: nn.Module) -> list[tuple[nn.Module, Casts]]:
    first = [module for module in model.modules() if fsdp1.is_wrapper(module)]
    return [
        *((inside(module), fsdp1.casts(module, module is first[0])) for module in first),
        *((inside(m), fsdp2.casts(m)) for m in model.modules() if fsdp2.is_sharded(m)),
    ]


def wrappers(model: nn.Module) -> set[str]:
    """The kinds of data parallelism that are really there."""
    found = set()
    for module in model.modules():
        if ddp.is_wrapper(module) or "DDP" in (kind.__name__ for kind in type(module).__bases__):
            found.add("DDP")
        elif fsdp1.is_wrapper(module):
            found.add("FSDP1")
        elif fsdp2.is_sharded(module):
            found.add(fsdp2.name(module))
    return found - {"FSDP2"} if "HSDP" in found else found


def is_wrappers_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    is_parallel = (getattr(hook, "__module__", None) or "").startswith(_PARALLEL_HOOKS)
    return is_parallel and not getattr(hook, "__qualname__", "").startswith(_PRECISION_HOOKS)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
