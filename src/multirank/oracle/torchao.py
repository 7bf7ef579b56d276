"""torchao's float8 layers and low-bit optimizers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def is_ours(value: object) -> bool:
    return any(kind.__module__.startswith("torchao.") for kind in type(value).__mro__)


def is_float8(module: nn.Module) -> bool:
    return is_ours(module) and isinstance(module, nn.Linear) and hasattr(module, "config")


def is_gathered_in_float8(weight: object) -> bool:
    """FSDP2 quantizes such a weight as it is stored, without casting it to `param_dtype` first."""
    weight = getattr(weight, "_local_tensor", weight)
    return is_ours(weight) and "Float8" in type(weight).__name__


def unconverted_experts(named_modules: Iterable[tuple[str, nn.Module]]) -> Iterator[str]:
    """Experts are stacked into one weight of three dimensions, which is no linear layer's.

    Converting a model to float8 passes over them without a word.
    """
    for prefix, module in named_modules:
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d) or is_ours(module):
            continue
        for name, weight in module.named_parameters(prefix, recurse=False):
            fits = weight.dim() == 3 and all(size % 16 == 0 for size in weight.shape[1:])
            if fits and len(weight) > 1 and not is_ours(getattr(weight, "_local_tensor", weight)):
                yield name


def quantizes(optimizer: Any) -> bool:
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    return is_ours(optimizer) and any(re.search("[48]bit|Fp8", name) for name in names)


def is_quantized(state: Any) -> bool:
    return hasattr(getattr(state, "_local_tensor", state), "codes")


def rounds_stochastically(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "bf16_stochastic_round", False))
