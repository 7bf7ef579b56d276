"""FullyShardedDataParallel: each rank holds a slice of many parameters, flattened into one.

Its own `summon_full_params` rewrites the state in which some of its bugs live, so it is not used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from multirank.oracle.layouts import dtensor
from multirank.oracle.layouts.pieces import Casts, Held, Piece


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, FullyShardedDataParallel)


def held(wrapper: FullyShardedDataParallel) -> Iterator[Held]:
    if wrapper._handle is not None:
        for index in range(len(wrapper._handle.flat_param._param_infos)):
            yield _hold(wrapper, index)


def casts(wrapper: FullyShardedDataParallel, is_root: bool) -> Casts:
    policy = wrapper.mixed_precision
    wanted = policy.cast_forward_inputs or (is_root and policy.cast_root_forward_inputs)
    return Casts(policy.param_dtype if wanted else None, buffers=policy.buffer_dtype)


def _gather(
    handle: Any, shape: torch.Size, start: int | None, part: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """Each rank adds its slice to zeros, as the slices differ in length."""
    whole = torch.zeros(shape, dtype=part.dtype, device=handle.device)
    whole.view(-1).narrow(0, start or 0, part.numel()).copy_(part.flatten())
    work = dist.all_reduce(whole, group=handle.process_group, async_op=True)

    def wait() -> torch.Tensor:
        work.wait()
        return whole

    return wait


def _hold(wrapper: FullyShardedDataParallel, index: int) -> Held:
    handle, policy = wrapper._handle, wrapper.mixed_precision
    flat, group = handle.flat_param, handle.process_group
    info, shard = flat._param_infos[index], flat._shard_param_infos[index]
    start, count = shard.offset_in_shard or 0, shard.numel_in_shard or 0
    parameter = flat if flat._params is None else flat._params[index]
    is_split = handle.uses_sharded_strategy

    def piece(mine: torch.Tensor) -> Piece:
        if not is_split:
            return Piece(dtensor.local(mine).view(flat._shapes[index]))
        whole = functools.partial(_gather, handle, flat._shapes[index], shard.intra_param_start_idx)
        return Piece(dtensor.local(mine), whole, (dist.get_rank(group),))

    def weight() -> Piece:
        stored = getattr(flat, "_local_shard", flat).detach()
        is_at_rest = parameter.numel() == count and parameter.dtype == stored.dtype
        return piece(parameter if is_at_rest else stored[start : start + count])

    def gradient() -> Piece | None:
        if parameter.grad is None:
            return None
        return piece(flat.grad[start : start + count] if parameter is flat else parameter.grad)

    sharing = [
        (other.module, other.param_name)
        for other in flat._shared_param_infos
        if other.prim_module is info.module and other.prim_param_name == info.param_name
    ]
    stored = handle._orig_param_dtype
    return Held(
        parameter,
        [(info.module, info.param_name), *sharing],
        weight,
        gradient,
        zeros=lambda: piece(torch.zeros(count, dtype=stored)),
        elements=flat._shapes[index].numel(),
        device=handle.device,
        computed=policy.param_dtype or stored,
        reduced=policy.reduce_dtype or policy.param_dtype or stored,
        trainable=parameter.requires_grad,
        offset=start if parameter is flat else 0,
    )
