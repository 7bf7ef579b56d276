"""`fully_shard`: parameters are DTensors, and are swapped for whole ones around a forward pass."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from multirank.oracle.layouts import dtensor
from multirank.oracle.layouts.pieces import Casts, Held

_REDUCTIONS = ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single")


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def plain_class(module: nn.Module) -> type:
    """`fully_shard` gives a module a class that has FSDP's methods first, and its own second."""
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


def groups(module: nn.Module) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def name(module: nn.Module) -> str:
    return "HSDP" if any(group.mesh_info.mesh.ndim > 1 for group in groups(module)) else "FSDP2"


def held(module: nn.Module) -> Iterator[Held]:
    for group in groups(module):
        for one in group.fsdp_params:
            policy = getattr(one, "mp_policy", None) or group.mp_policy
            info = one._module_info
            places = [(info.module, info.param_name)]
            places += zip(info.shared_modules, info.shared_param_names, strict=True)
            is_at_rest = one.sharded_state.name == "SHARDED"
            parameter = getattr(*places[0]) if is_at_rest else one.sharded_param
            cast = policy.param_dtype if parameter.is_floating_point() else None
            yield dataclasses.replace(
                dtensor.hold(parameter, places, group.mesh_info.mesh.ndim),
                device=group.device,
                computed=cast or parameter.dtype,
                reduced=policy.reduce_dtype or cast or parameter.dtype,
                aliases=[one._unsharded_param] if hasattr(one, "_unsharded_param") else [],
            )


def casts(module: nn.Module) -> Casts:
    policy = module._get_fsdp_state()._mp_policy
    return Casts(policy.param_dtype if policy.cast_forward_inputs else None, policy.output_dtype)


@contextlib.contextmanager
def narrow_reductions(model: nn.Module) -> Iterator[dict[str, torch.dtype]]:
    """Over a backward pass: the modules whose gradients were reduced in less than `reduce_dtype`.

    Numbers cannot show this where a narrow sum over one mesh dimension is followed by a wide one.
    """
    found: dict[str, torch.dtype] = {}
    with contextlib.ExitStack() as stack:
        for module in filter(is_sharded, model.modules()):
            asked = module._get_fsdp_state()._mp_policy.reduce_dtype
            for group in groups(module) if asked else ():
                note = functools.partial(_note, found, group._module_fqn or "the model", asked)
                watched = functools.partial(
                    torch._dynamo.disable(_noting), group.post_backward, note
                )
                stack.enter_context(mock.patch.object(group, "post_backward", watched))
        yield found


def _note(found: dict[str, torch.dtype], name: str, asked: torch.dtype, used: torch.dtype) -> None:
    if used.is_floating_point and torch.finfo(used).bits < torch.finfo(asked).bits:
        found[name] = used


def _noting(post_backward: Callable[..., Any], note: Callable[[Any], None], *args: Any) -> Any:
    def reduce(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(next(v for v in (*args, *kwargs.values()) if isinstance(v, torch.Tensor)).dtype)
        return real(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for home in (dist, sys.modules["torch.distributed._functional_collectives"]):
            for function in (function for function in _REDUCTIONS if hasattr(home, function)):
                noted = functools.partial(reduce, getattr(home, function))
                stack.enter_context(mock.patch.object(home, function, noted))
        return post_backward(*args)
