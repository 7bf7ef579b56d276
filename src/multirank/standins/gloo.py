"""Collectives that NCCL has, and that gloo lacks or gets wrong on some releases."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist

import multirank
from multirank.standins import active, dispatch

_UNDER_WAY: list[Any] = []


def _is_gloo_on_cpu() -> bool:
    # A group that was made with no backend named has gloo for CPU tensors.
    is_gloo = re.search("gloo|undefined", dist.get_backend()) is not None
    return is_gloo and multirank.device().type == "cpu"


def _sends_through_gloo() -> bool:
    return _is_gloo_on_cpu() or dist.get_backend() == "staged"


def _works(probe: Callable[[], bool]) -> bool:
    """gloo refuses on every rank before it sends anything, so a refusal leaves the group sound."""
    try:
        return probe()
    except RuntimeError:
        return False


def _hidden(standin: Callable[..., Any], *real: Any) -> Any:
    """Dynamo passes over FSDP's frames, and would otherwise compile ours, which they call."""
    return functools.partial(torch._dynamo.disable(standin), *real)


def lacks_bf16() -> bool:
    return _is_gloo_on_cpu() and not _works(_sums_bf16)


def lacks_reduce_scatter() -> bool:
    return _is_gloo_on_cpu() and not _works(lambda: _scattered_ones() > 0)


@functools.cache
def for_data_parallel() -> None:
    """Gathers and reductions of flat tensors in fp32 and bf16, as both FSDPs use them."""
    if not _is_gloo_on_cpu():
        return
    if not _works(lambda: _gathers(torch.float32)):
        active.note("flat gathers")
        dist.all_gather_into_tensor = _hidden(_gather_by_parts)
    if not _works(_sums_bf16):
        active.note("bf16 collectives")
        dist.all_gather = _hidden(_gather_bytes, dist.all_gather)
        dist.all_reduce = _hidden(_reduce_in_fp32, dist.all_reduce)
    if not _works(lambda: _scattered_ones() == 1):
        # One cause is pytorch/pytorch#162338: gloo is asked for an average and gives the sum.
        active.note("an averaging reduce-scatter")
        dist.all_reduce = _hidden(_average_by_sum, dist.all_reduce)
        dist.reduce_scatter_tensor = _hidden(_reduce_then_slice)


@functools.cache
def for_averages() -> None:
    """For a script that asks for an average itself."""
    if _is_gloo_on_cpu() and not _works(_averages):
        dist.all_reduce = _hidden(_average_by_sum, dist.all_reduce)


@functools.cache
def for_partial_averages() -> None:
    """DTensor asks for an average where a mean was taken over shards."""
    if not _is_gloo_on_cpu() or _works(_averages):
        return
    from torch.distributed import _functional_collectives as collectives

    active.note("an averaging all-reduce")
    collectives.all_reduce = functools.partial(_functional_average, collectives.all_reduce)


@functools.cache
def for_float8() -> None:
    """Sends float8 as bytes. It sits below DTensor, FSDP2 and compiled code, which all gather."""
    if not _is_gloo_on_cpu() or _works(lambda: _gathers(torch.float8_e4m3fn)):
        return
    active.note("gathering float8 as bytes")
    gathers = torch.ops.c10d._allgather_base_, torch.ops.c10d.allgather_into_tensor_coalesced_
    dispatch.ahead_of_kernels({gather.default: _with_float8_as_bytes for gather in gathers})


@functools.cache
def for_resharding() -> None:
    """On the CPU, DTensor gathers and slices in place of its all-to-all, whatever gloo can do."""
    if not _is_gloo_on_cpu():
        return
    ones, everyone = torch.ones(dist.get_world_size(), 1), dist.group.WORLD
    if _works(lambda: _all_to_all(ones, 1, 0, everyone).all().item()):
        from torch.distributed.tensor import placement_types

        placement_types.shard_dim_alltoall = _all_to_all_on_a_mesh
    else:
        active.note("a gather for DTensor's all-to-all")


def _all_to_all_on_a_mesh(tensor: Any, gathered: int, cut: int, mesh: Any, dimension: int) -> Any:
    return _all_to_all(tensor, gathered, cut, mesh.get_group(dimension))


def _all_to_all(tensor: torch.Tensor, gathered: int, cut: int, group: Any) -> Any:
    return torch.ops._dtensor.shard_dim_alltoall(tensor, gathered, cut, group.group_name)


@functools.cache
def for_pipelines() -> None:
    """NCCL makes one request of a batch of messages, and gloo one of each. Older schedules keep
    only the last, so that the others are dropped (pytorch/pytorch#132644)."""
    for_greetings()
    schedules = sys.modules.get("torch.distributed.pipelining.schedules")
    if schedules and _sends_through_gloo() and schedules._batch_p2p([]) is None:
        active.note("one request for a batch of messages")
        dist.batch_isend_irecv = _as_one_request


@functools.cache
def for_greetings() -> None:
    """Stages open their connections with a message that nobody reads. Some releases send more
    bytes than the neighbour expects, and gloo aborts."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    name = "_get_init_p2p_neighbors_ops"
    if stages and _sends_through_gloo() and (greet := getattr(stages.PipelineStage, name, None)):
        setattr(stages.PipelineStage, name, functools.partialmethod(_in_one_dtype, greet))


def _in_one_dtype(stage: Any, greet: Any, *args: Any, **kwargs: Any) -> Any:
    messages = greet(stage, *args, **kwargs)
    if len({message.tensor.dtype for message in messages}) > 1:
        active.note("a greeting of the expected size")
        for message in messages:
            message.tensor = message.tensor.float()
    return messages


def _as_one_request(operations: Any) -> list[Any]:
    # One by one, as for tensors on a GPU these releases would ask gloo to coalesce them.
    requests = [each.op(each.tensor, each.peer, each.group, each.tag) for each in operations]

    def wait() -> None:
        while requests:
            requests.pop().wait()

    _UNDER_WAY.append(requests)  # gloo cancels a send that nobody holds
    return [types.SimpleNamespace(wait=wait)]


def _gathers(dtype: torch.dtype) -> bool:
    mine = torch.ones(1).to(dtype)
    gathered = torch.zeros(dist.get_world_size()).to(mine.dtype)
    dist.all_gather_into_tensor(gathered, mine)
    return bool((gathered.float() == 1).all())


def _sums_bf16() -> bool:
    total = torch.ones(1, dtype=torch.bfloat16)
    dist.all_reduce(total)
    return bool(total == dist.get_world_size())


def _averages() -> bool:
    mine = torch.ones(1)
    dist.group.WORLD.allreduce(mine, dist.ReduceOp.AVG).wait()  # below any stand-in
    return bool(mine == 1)


def _scattered_ones() -> float:
    """What comes of asking for the average of ones."""
    mine = torch.zeros(1)
    dist.reduce_scatter_tensor(mine, torch.ones(dist.get_world_size()), op=dist.ReduceOp.AVG)
    return float(mine)


def _gather_by_parts(output: Any, mine: Any, group: Any = None, async_op: bool = False) -> Any:
    return dist.all_gather(list(output.chunk(dist.get_world_size(group))), mine, group, async_op)


def _gather_bytes(all_gather: Any, parts: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype == torch.bfloat16:
        parts, tensor = [part.view(torch.uint8) for part in parts], tensor.view(torch.uint8)
    return all_gather(parts, tensor, *args, **kwargs)


def _reduce_in_fp32(all_reduce: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype != torch.bfloat16:
        return all_reduce(tensor, *args, **kwargs)
    wide = tensor.float()
    if work := all_reduce(wide, *args, **kwargs):
        work.wait()
    tensor.copy_(wide)
    return work


def _average_by_sum(
    all_reduce: Any,
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if op != dist.ReduceOp.AVG:
        return all_reduce(tensor, op, group, async_op)
    active.note("an averaging all-reduce")
    return all_reduce(tensor.div_(dist.get_world_size(group)), dist.ReduceOp.SUM, group, async_op)


def _functional_average(all_reduce: Any, tensor: Any, reduceOp: str, group: Any) -> Any:
    if reduceOp.lower() != "avg":
        return all_reduce(tensor, reduceOp, group)
    mesh, dimension = group
    return all_reduce(tensor / mesh.size(dimension), "sum", group)


def _reduce_then_slice(
    output: torch.Tensor, input: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None
) -> None:
    total = input.clone()
    dist.all_reduce(total, op, group)
    output.copy_(total.chunk(dist.get_world_size(group))[dist.get_rank(group)])


def _with_float8_as_bytes(kernel: Any, outputs: Any, inputs: Any, *rest: Any) -> Any:
    def as_bytes(value: Any) -> Any:
        if isinstance(value, list):
            return [as_bytes(tensor) for tensor in value]
        return value.view(torch.uint8) if value.element_size() == 1 else value

    result = kernel(as_bytes(outputs), as_bytes(inputs), *rest)
    return (outputs, result[1]) if isinstance(result, tuple) else result
