"""torch's own float8 matmul on the CPU, held to the rules that CUDA's has and the CPU's lacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

import multirank
from multirank.standins import active

_SIZE = 16


@functools.cache
def has_kernel(rowwise: bool = False) -> bool:
    """Whether this rank's device multiplies float8 matrices, with one scale or one for each row."""
    if not hasattr(torch, "_scaled_mm"):
        return False
    ones = torch.ones(_SIZE, _SIZE, device=multirank.device())
    matrix = ones.to(torch.float8_e4m3fn)
    scale = ones[:, :1].clone() if rowwise else ones[0, 0].clone()
    try:
        product = torch._scaled_mm(
            matrix, matrix.t(), scale_a=scale, scale_b=scale.t(), out_dtype=torch.bfloat16
        )
    except RuntimeError:  # no kernel in this release, or none for this GPU
        return False
    first = product[0] if isinstance(product, tuple) else product  # torch 2.4 adds the amax
    return bool((first == _SIZE).all())


@functools.cache
def with_cudas_rules() -> Any:
    """The check sits below DTensor and compiled code, so it sees what the kernel would."""
    if multirank.device().type == "cuda":
        return None
    active.note("the CPU's float8 matmul, under CUDA's rules")
    library = torch.library.Library("aten", "IMPL")
    for name in ("default", "out"):
        operator = getattr(torch.ops.aten._scaled_mm, name)
        kernel = functools.partial(_checked, operator)
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library  # the cache keeps it, and with it the registration


def objections(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, result: Any
) -> Iterator[str]:
    """What CUDA would refuse in `a @ b`, where `result` is the dtype asked for."""
    if a.stride(1) != 1 or a.stride(0) < a.size(1):
        yield f"the first matrix must be row-major, and its strides are {a.stride()}"
    if b.stride(0) != 1 or b.stride(1) < b.size(0):
        yield f"the second matrix must be column-major, and its strides are {b.stride()}"
    if any(size % _SIZE for size in b.shape):
        yield f"the second matrix's sizes must divide by {_SIZE}, and are {tuple(b.shape)}"
    if a.dtype == b.dtype == torch.float8_e5m2:
        yield "the matrices must not both be e5m2"
    if {scale_a.dtype, scale_b.dtype} != {torch.float32}:
        yield "the scales must be fp32"
    if scale_a.numel() == scale_b.numel() == 1:
        return
    if (scale_a.shape, scale_b.shape) != ((a.size(0), 1), (1, b.size(1))):
        yield "the scales must be one for each matrix, or one for each row and column of the result"
    if not (scale_a.is_contiguous() and scale_b.is_contiguous()):
        yield "scales for each row must be contiguous"
    if result not in (torch.bfloat16, torch.float16):
        yield f"scales for each row need a 16-bit result, not {result}"


def _checked(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs
    tensors = (given[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    if found := list(objections(*tensors, given.get("out_dtype"))):  # type: ignore[call-arg]
        raise RuntimeError(f"CUDA's float8 matmul would refuse this: {'; '.join(found)}")
    with _without_onednn():
        return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """So that every CPU runs one kernel. With AMX, torch takes oneDNN's, which can take minutes."""
    before = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before
