"""flash-attn's usual functions, and torch's `varlen_attn`, on torch's plain attention."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import itertools
import sys
import types
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor
from torch.nn import functional

from multirank.standins import active

_MODULES = ("flash_attn", "flash_attn.flash_attn_interface")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    deterministic: bool = False,
    **others: Any,
) -> Tensor:
    """Each is (batch, position, head, width). A mask is aligned with the last position."""
    if asked := [name for name, value in others.items() if torch.is_tensor(value) or value]:
        raise NotImplementedError(f"flash-attn's {asked[0]} needs a GPU")
    allowed = _band(q.size(1), k.size(1), window_size[0], 0 if causal else window_size[1])
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return _attend(q, k, v, allowed, dropout_p, softmax_scale)


def _band(queries: int, keys: int, before: int, after: int) -> Tensor:
    """A negative reach has no limit."""
    ahead = torch.arange(keys)[None] - (torch.arange(queries) + keys - queries)[:, None]
    return ((ahead >= -before) | (before < 0)) & ((ahead <= after) | (after < 0))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, dropout: float, scale: float | None
) -> Tensor:
    if not torch.compiler.is_compiling():
        active.note("flash attention")
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    result = functional.scaled_dot_product_attention(q, k, v, allowed, dropout, scale=scale)
    return result.transpose(1, 2).contiguous()


@torch._dynamo.disable
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    spans = [
        [slice(*pair) for pair in itertools.pairwise(ends.tolist())]
        for ends in (cu_seqlens_q, cu_seqlens_k)
    ]
    parts = [
        flash_attn_func(q[None, own], k[None, theirs], v[None, theirs], *args, **kwargs)[0]
        for own, theirs in zip(*spans, strict=True)
        if own.stop > own.start
    ]
    return torch.cat([*parts, q.new_zeros(len(q) - spans[0][-1].stop, q.size(1), v.size(2))])


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    sizes = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(*qkv.unbind(1), *sizes, *args, **kwargs)


def _varlen_attn(*args: Any, scale: float | None = None, **options: Any) -> Tensor:
    options = {k: v for k, v in options.items() if k not in ("enable_gqa", "num_splits")}
    causal = options.pop("is_causal", False)
    return flash_attn_varlen_func(*args, softmax_scale=scale, causal=causal, **options)


def _for_transformers(
    module: Any, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Each is (batch, head, position, width). Packed sequences show in their positions."""
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    reach = (options.get("sliding_window") or 0) - 1
    allowed = _band(q.size(2), k.size(2), reach, 0 if causal else reach)[None, None]
    if padding is not None:
        allowed = allowed & padding[:, None, None, : k.size(2)].bool()
    elif (places := options.get("position_ids")) is not None and places.shape[1:] == k.shape[2:3]:
        texts = (places == places.min()).cumsum(1)
        allowed = allowed & (texts[:, None, -q.size(2) :, None] == texts[:, None, None, :])
    return _attend(q, k, v, allowed, options.get("dropout", 0.0), options.get("scaling")), None


def in_place_of_flash(config: Any) -> None:
    """For transformers' class of configs."""
    real = config._attn_implementation

    def chosen(instance: Any) -> Any:
        return _registered() if "flash" in str(name := real.fget(instance)) else name

    config._attn_implementation = property(chosen, real.fset)


@torch._dynamo.assume_constant_result
def _registered() -> str:
    from transformers import AttentionInterface, masking_utils

    AttentionInterface.register("stand_in", _for_transformers)
    masking_utils.AttentionMaskInterface.register("stand_in", masking_utils.flash_attention_mask)
    return "stand_in"


class _Finder:
    """Only for the script's own imports: a library that finds flash-attn wants all of it."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        frame = sys._getframe(1)
        while frame.f_back and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if name in _MODULES and "-packages/" not in frame.f_code.co_filename:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        own = {name: value for name, value in globals().items() if name.startswith("flash_attn")}
        vars(module).update(own, __version__="2.8.3")


def offer() -> None:
    sys.meta_path.insert(0, _Finder())
    torch.nn.attention.activate_flash_attention_impl = lambda *_, **__: None
    with contextlib.suppress(ImportError):
        vars(importlib.import_module("torch.nn.attention.varlen"))["varlen_attn"] = _varlen_attn
