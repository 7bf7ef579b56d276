"""Finds the first module whose output is off, in the step after one whose result was.

Only then are hooks put on every module, which could change what dynamo compiles.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from multirank.check.ranks import trees
from multirank.check.ranks.forward import Forward
from multirank.oracle import compare, layouts, torchao
from multirank.oracle.layouts import Held, Piece


@contextlib.contextmanager
def outputs_of(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Piece]]:
    """The first tensor that each returns, in the order in which they return."""
    found: dict[str, Piece] = {}

    def keep(name: str, output: Any) -> None:
        for _, tensor in list(trees.tensors(output))[:1]:
            found.setdefault(name, layouts.piece(tensor))

    def hook(name: str, untraced: Callable[..., None], _: Any, __: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            untraced(name, output)

    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            keeping = functools.partial(hook, name, torch._dynamo.disable(keep))
            stack.enter_context(module.register_forward_hook(keeping))
        yield found


def first_wrong(forward: Forward, tolerance: float, index: int) -> str:
    """A plain tensor that is narrower than its reference is taken for the shard of this index."""
    found = layouts.wholes(forward.inner_outputs)
    with contextlib.ExitStack() as stack, torch.enable_grad():
        kept: list[dict[str, Piece]] = []

        def watch() -> None:
            kept.append(stack.enter_context(outputs_of(forward.reference.modules)))

        with forward.replayed(dict, watch):
            stack.close()
    for name, piece in kept[0].items():
        if name in found and found[name].dim() == (expected := piece.whole).dim():
            for dim, (size, whole) in enumerate(
                zip(found[name].shape, expected.shape, strict=True)
            ):
                if 0 < size < whole and whole % size == 0:
                    expected = expected.narrow(dim, index % (whole // size) * size, size)
            pair = (t.float().nan_to_num(0, 1, -1) for t in (found[name], expected))
            if found[name].shape == expected.shape and compare.distance(*pair) > tolerance:
                return name
    return ""


def traits(model: nn.Module, held: list[Held], is_compiled: bool) -> dict[str, str]:
    """For each module that has a name. `is_compiled` is for one that a compiled function calls."""
    wrapped = [
        m for m in model.modules() if isinstance(m, OptimizedModule) or m._compiled_call_impl
    ]
    compiled = {id(part) for module in wrapped for part in module.modules()}
    split = {id(module) for one in held if len(one.tensor_peers) > 1 for module, _ in one.places}
    sharded = layouts.wrappers(model) - {"DDP"}
    found = {}
    for name, module in layouts.modules(model):
        parts = list(module.modules())
        words = [layouts.plain_class(module).__name__]
        words += ["compiled"] * (id(module) in compiled or (is_compiled and not wrapped))
        words += ["in float8"] * any(map(torchao.is_float8, parts))
        words += ["split across ranks"] * any(id(part) in split for part in parts)
        found[name] = ", ".join(words + [f"sharded by {wrapper}" for wrapper in sharded])
    return found
