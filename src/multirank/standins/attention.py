"""DTensor's rule for attention, which torch has only for a GPU's kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch

from multirank.standins import active, dispatch


@functools.cache
def on_dtensors() -> None:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.experimental import register_sharding

    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    known = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
    for operator, outputs in ((forward, 2), (backward, 3)):
        if dispatch.has_cpu_kernels() and operator not in known:
            register_sharding(operator)(functools.partial(_by_batch_or_head, outputs))


def _by_batch_or_head(outputs: int, *args: Any, **_: Any) -> list[tuple[list[Any], list[Any]]]:
    from torch.distributed.tensor import Replicate, Shard

    active.note("attention on DTensors")
    return [
        ([how] * outputs, [how if hasattr(each, "placements") else None for each in args])
        for how in (Replicate(), Shard(0), Shard(1))
    ]
