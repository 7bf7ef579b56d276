"""The CPU's LayerNorm adds up its parameters' gradients in their own dtype, and CUDA's in fp32.

In bf16, a sum of 1,024 ones comes to 256 that way. Inductor's code does not lose what the eager
kernel loses, so the two would disagree over many tokens.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from multirank.compat import active, dispatch


@functools.cache
def summing_in_fp32() -> Any:
    operator = torch.ops.aten.native_layer_norm_backward.default
    return dispatch.ahead_of_kernels({operator: _widened}) if dispatch.has_cpu_kernels() else None


def _widened(kernel: Any, *args: Any) -> Any:
    gradient, weight = args[0], args[5]
    is_narrow = weight is not None and weight.dtype == torch.bfloat16
    if not (is_narrow and dispatch.has_cpu_kernels(gradient.device)):
        return kernel(*args)
    active.note("LayerNorm's gradients summed in fp32")
    wide = (value.float() if isinstance(value, torch.Tensor) else value for value in args)
    results = kernel(*wide)
    return tuple(None if result is None else result.to(weight.dtype) for result in results)
