"""Sums in bf16 as a GPU does them: in fp32, and rounded once."""

from __future__ import annotations

import functools
from typing import Any

import torch

from multirank.standins import active, dispatch


@functools.cache
def through_fp32() -> None:
    """A CPU without bf16 instructions has only a plain loop for matmuls, tens of times slower."""
    packets = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
    operators = [operator for packet in packets for operator in (packet.default, packet.out)]
    if dispatch.has_cpu_kernels():
        dispatch.ahead_of_kernels(dict.fromkeys(operators, _widened))


def _widened(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Operands of mixed dtypes go to the real kernel, whose refusal is how some bugs show."""
    out = kwargs.get("out")
    tensors = args if out is None else (*args, out)
    if any(tensor.dtype != torch.bfloat16 or tensor.is_meta for tensor in tensors):
        return kernel(*args, **kwargs)
    active.note("bf16 matmuls through fp32")
    wide = [tensor.float() for tensor in args]
    if out is None:
        return kernel(*wide, **kwargs).bfloat16()
    product = kernel(*wide, **kwargs | {"out": wide[0].new_empty(0)})
    return out.resize_(product.shape).copy_(product)


@functools.cache
def summing_in_fp32() -> None:
    """The CPU's LayerNorm adds up its parameters' gradients in their own dtype.

    In bf16, a sum of 1,024 ones comes to 256 that way. Inductor's code does not lose what the eager
    kernel loses, so the two would disagree over many tokens.
    """
    operator = torch.ops.aten.native_layer_norm_backward.default
    if dispatch.has_cpu_kernels():
        dispatch.ahead_of_kernels({operator: _norm_in_fp32})


def _norm_in_fp32(kernel: Any, *args: Any) -> Any:
    gradient, weight = args[0], args[5]
    is_narrow = weight is not None and weight.dtype == torch.bfloat16
    if not (is_narrow and dispatch.has_cpu_kernels(gradient.device)):
        return kernel(*args)
    active.note("LayerNorm's gradients summed in fp32")
    wide = (value.float() if isinstance(value, torch.Tensor) else value for value in args)
    results = kernel(*wide)
    return tuple(None if result is None else result.to(weight.dtype) for result in results)
