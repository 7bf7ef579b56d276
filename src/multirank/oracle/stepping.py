"""What an optimizer's step should have done: the same optimizer, eager, on plain copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from multirank.oracle import compare, reference, torchao
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Tensors


def copies_of(weights: Tensors, stochastic: bool) -> Tensors:
    """Where the real optimizer rounds stochastically, the reference keeps the exact result."""
    return {
        name: nn.Parameter(
            weight.float() if stochastic and weight.dtype == torch.bfloat16 else weight.clone(),
            weight.is_floating_point(),
        )
        for name, weight in weights.items()
    }


class ReferenceOptimizer:
    """An optimizer that holds `copies` of this rank's shards, and keeps a state of its own.

    Shards, because torchao quantizes a shard's state in blocks, and only if the shard is large:
    on whole tensors it would round differently, and a tolerance for that would hide real faults.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, copies: Tensors) -> None:
        self.optimizer = optimizer
        self._copies = copies

    @torch.no_grad()
    def step(self, weights: Tensors, gradients: Tensors) -> Tensors:
        for name, copied in self._copies.items():
            copied.copy_(weights[name])
            copied.grad = gradients[name].to(copied, copy=True) if name in gradients else None
        with reference.eager():
            self.optimizer.step()
        for name in self._exact(weights):
            # State that is not quantized has the parameter's dtype, and the real one is bf16.
            for key, value in self.optimizer.state.get(self._copies[name], {}).items():
                if key != "step" and type(value) is torch.Tensor:
                    value.copy_(value.bfloat16())
        return {name: copied.detach().clone() for name, copied in self._copies.items()}

    def gaps(self, step: int, before: Tensors, after: Tensors, expected: Tensors) -> Iterator[Gap]:
        if exact := {name: expected[name] for name in self._exact(before)}:
            yield from compare.rounding(step, after, exact)
            expected = expected | compare.nearest_allowed(after, exact)
        kind = "low-bit update" if torchao.quantizes(self.optimizer) else "update"
        by_muon = {name: before[name] for name in self._orthogonalized()}
        others = {name: value for name, value in before.items() if name not in by_muon}
        yield from compare.updates(step, kind, others, after, expected)
        yield from compare.updates(step, "orthogonal update", by_muon, after, expected)

    def parts(self) -> Iterable[torch.optim.Optimizer]:
        return self.optimizer if isinstance(self.optimizer, Iterable) else [self.optimizer]

    def _orthogonalized(self) -> Iterator[str]:
        """Muon iterates in bf16, and multiplies a rounding in a weak direction by hundreds."""
        names = {id(copied): name for name, copied in self._copies.items()}
        for part in (part for part in self.parts() if "muon" in type(part).__name__.lower()):
            for group in (group for group in part.param_groups if group.get("use_muon", True)):
                yield from (names[id(p)] for p in group["params"] if p.dim() > 1)

    def _exact(self, weights: Tensors) -> list[str]:
        return [name for name, copy in self._copies.items() if copy.dtype != weights[name].dtype]
