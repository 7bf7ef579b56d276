"""bf16 matmuls as a GPU does them: summed in fp32, and rounded once.

A CPU without bf16 instructions has only a plain loop for them, tens of times slower than fp32.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from multirank.compat import active, dispatch


@functools.cache
def through_fp32() -> Any:
    packets = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
    operators = [operator for packet in packets for operator in (packet.default, packet.out)]
    if dispatch.has_cpu_kernels():
        return dispatch.ahead_of_kernels(dict.fromkeys(operators, _widened))
    return None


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
