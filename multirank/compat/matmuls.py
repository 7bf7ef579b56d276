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
    untraced = torch.compiler.disable(_widened)  # or dynamo would take it up after a break
    kernels = {
        operator: functools.partial(untraced, operator, packet.default)
        for packet in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        for operator in (packet.default, packet.out)
    }
    return dispatch.ahead_of_cpu_kernels(kernels)


def _widened(operator: Any, returning: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Operands of mixed dtypes go to the real kernel, whose refusal is how some bugs show."""
    keys = keys.remove(torch._C.DispatchKey.BackendSelect)
    out = kwargs.get("out")
    tensors = args if out is None else (*args, out)
    if not all(tensor.dtype == torch.bfloat16 and tensor.is_cpu for tensor in tensors):
        return operator.redispatch(keys, *args, **kwargs)
    active.note("bf16 matmuls through fp32")
    scalars = {name: value for name, value in kwargs.items() if name != "out"}
    product = returning.redispatch(keys, *(tensor.float() for tensor in args), **scalars)
    return product.bfloat16() if out is None else out.resize_(product.shape).copy_(product)
