"""torch's ring attention knows only CUDA's kernels. This lets the same ring call the CPU's."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any

import torch

import multirank
from multirank.standins import active

_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"
_SEQUENCE = 2


@functools.cache
def for_cpu() -> None:
    import pytest

    if multirank.device().type == "fake":
        pytest.skip(
            "ring attention needs a fused attention kernel, and the fake accelerator has none"
        )
    if multirank.device().type != "cpu":
        return
    public = importlib.import_module("torch.distributed.tensor.experimental").context_parallel
    home = sys.modules[inspect.unwrap(public).__globals__["__name__"]]  # it moves between releases
    forward = home._templated_ring_attention
    if "seq_dim" not in inspect.signature(forward).parameters:
        pytest.skip("_templated_ring_attention of this torch has no seq_dim")
    backward = functools.partial(home._templated_ring_attention_backward, grad_out_name="grad_out")
    handlers = getattr(home, "custom_ops", None) or home.customized_ops
    active.note("ring attention with the CPU's kernel")
    for name, ring, results in ((_KERNEL, forward, 2), (f"{_KERNEL}_backward", backward, 3)):
        handlers[getattr(torch.ops.aten, name).default] = functools.partial(_round, ring, results)


def _round(ring: Any, results: int, kernel: Any, args: Any, kwargs: Any) -> Any:
    given = dict(zip((a.name for a in kernel._schema.arguments), args, strict=False)) | kwargs
    query = given["query"]
    mesh = query.device_mesh
    local = {name: getattr(v, "_local_tensor", v) for name, v in given.items()}
    takes_a_group = "group" in inspect.signature(ring).parameters
    found = ring(mesh.get_group() if takes_a_group else mesh, _SEQUENCE, kernel, **local)
    return tuple(
        type(query).from_local(part, mesh, query.placements, run_check=False)
        for part in found[:results]
    )
