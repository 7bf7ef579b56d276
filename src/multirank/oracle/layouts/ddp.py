"""DistributedDataParallel: every rank holds whole, plain tensors."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_COMPRESSING = {"bf16_compress": torch.bfloat16, "fp16_compress": torch.float16}


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel)


def hook_names(wrapper: DistributedDataParallel) -> list[str]:
    """Those of torch's own communication hooks that are registered."""
    hooks = [hook for hook, _ in getattr(wrapper, "_comm_hooks", ())]
    return [h.__qualname__ for h in hooks if getattr(h, "__module__", "").startswith("torch.")]


def reduced_in(wrapper: DistributedDataParallel) -> torch.dtype | None:
    """A compressing hook is a way to ask for a narrow reduction."""
    return next((_COMPRESSING[n[:13]] for n in hook_names(wrapper) if n[:13] in _COMPRESSING), None)
