"""What scripts use on a GPU, and the CPU or gloo lacks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import _init_utils
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from multirank.standins import active, arithmetic, dispatch

_FLAT = (
    "reduce_scatter_tensor",
    "reduce_scatter_single",
    "all_gather_into_tensor",
    "all_gather_single",
)
_CAPTURABLE = "_get_capturable_supported_devices"
_LIBRARIES: list[Any] = []


def add() -> None:
    arithmetic.through_fp32()
    nn.SyncBatchNorm.forward = _synchronized(nn.SyncBatchNorm.forward)
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
    _init_utils._check_module_states_for_sync_module_states = lambda _: None
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and hasattr(module, _CAPTURABLE):
            setattr(module, _CAPTURABLE, lambda supports_xla=True: ["cpu", "cuda"])
    # A script may allow only kernels that the CPU has not.
    allow = torch._C._set_sdp_use_math
    torch._C._set_sdp_use_math = lambda _: allow(True)
    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    for packet in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
        for name in {"dtype", "dtype_out"}.intersection(packet.overloads()):
            if not (operator := getattr(packet, name)).has_kernel_for_dispatch_key("CPU"):
                library.impl(operator, functools.partial(_in_that_dtype, packet.default), "CPU")
    dataloader._BaseDataLoaderIter.__init__ = _apart(dataloader._BaseDataLoaderIter.__init__)
    for name in _FLAT:
        if real := getattr(dist, name, None):
            setattr(dist, name, _with_a_future(real))
    reductions = torch.ops.c10d.allreduce_.default, torch.ops.c10d._reduce_scatter_base_.default
    dispatch.ahead_of_kernels(dict.fromkeys(reductions, _multiplied_first))


def _apart(begin: Callable[..., None]) -> Callable[..., None]:
    """A loader draws its seed on the CPU, which leaves a GPU's dropout as it would have been."""

    @functools.wraps(begin)
    def beginning(*args: Any, **kwargs: Any) -> None:
        with torch.random.fork_rng([], enabled="CUDA" in active.NAMES):
            begin(*args, **kwargs)

    return beginning


def _in_that_dtype(operator: Any, *args: Any, out: Any = None, **kwargs: Any) -> torch.Tensor:
    *tensors, dtype = args
    result = operator(*(tensor.to(dtype) for tensor in tensors), **kwargs)
    return result if out is None else out.resize_as_(result).copy_(result)


def _multiplied_first(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """NCCL's PREMUL_SUM, on a torch that lets Python read a kernel's operation."""
    at = max(at for at, value in enumerate(args) if isinstance(value, torch.ScriptObject))
    if not hasattr(args[at], "op") or args[at].op() != int(dist.ReduceOp.PREMUL_SUM):
        return kernel(*args, **kwargs)
    active.note("a sum that multiplies first")
    factor, given = dist.ReduceOp.unbox(args[at]).__getstate__()[1], [*args]
    given[at] = dist.ReduceOp(dist.ReduceOp.SUM).boxed()
    given[at - 2] = [t.mul_(factor) for t in args[0]] if at == 2 else args[1] * factor
    return kernel(*given, **kwargs)


class _Finished:
    def __init__(self, result: torch.Tensor) -> None:
        self._result = result

    def wait(self, *_: Any) -> bool:
        return True

    is_completed = wait

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result([self._result])
        return future


def _with_a_future(real: Callable[..., Any]) -> Callable[..., Any]:
    """gloo's have none. They also take only flat tensors, or ones that are joined by rows."""

    @functools.wraps(real)
    def collective(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or len(args) < 2:
            return real(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "multirank.")):
            return real(*args, **kwargs)
        flat = [t.detach().view(-1) if t.is_contiguous() else t.detach() for t in args[:2]]
        work = real(*flat, *args[2:], **kwargs)
        return work and work.wait() and _Finished(args[0])

    return collective


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        dist.all_reduce(total := tensor.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        dist.all_reduce(total := gradient.clone(), group=context.group)
        return total, None


def _synchronized(real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def forward(norm: nn.SyncBatchNorm, batch: torch.Tensor) -> torch.Tensor:
        if not (norm.training and dist.is_initialized()):
            return real(norm, batch)
        active.note("SyncBatchNorm")
        wide, others = batch.float(), [dim for dim in range(batch.dim()) if dim != 1]
        shape = [-1 if dim == 1 else 1 for dim in range(batch.dim())]
        rows = wide.new_tensor([wide.numel() // wide.size(1)])
        totals = _Sum.apply(torch.cat([wide.sum(others), rows]), norm.process_group)
        count = totals[-1].detach()
        centred = wide - (mean := totals[:-1] / count).view(shape)
        variance = _Sum.apply(centred.square().sum(others), norm.process_group) / count
        if norm.track_running_stats:
            with torch.no_grad():
                norm.num_batches_tracked += 1
                share = norm.momentum or 1 / float(norm.num_batches_tracked)
                unbiased = variance * count / (count - 1).clamp(min=1)
                norm.running_mean.lerp_(mean.to(norm.running_mean), share)
                norm.running_var.lerp_(unbiased.to(norm.running_var), share)
        result = centred * (variance + norm.eps).rsqrt().view(shape)
        if norm.affine:
            result = result * norm.weight.view(shape) + norm.bias.view(shape)
        return result.to(batch.dtype)

    return torch._dynamo.disable(forward)
