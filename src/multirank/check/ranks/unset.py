"""Finds weights and buffers that were never given values, as after `to_empty()`.

While the model is built, torch fills new memory with NaN. What still holds NaN as the model first
runs is noted, and set to zero so that the rest can be checked.
"""

from __future__ import annotations

import weakref

import torch
import torch.utils.deterministic
from torch import nn

from multirank.oracle import layouts


class Unset:
    def __init__(self) -> None:
        self.weights: set[tuple[int, str]] = set()
        self.buffers: set[tuple[int, str]] = set()
        """Each by its module's id, and its name there."""
        self._settled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._before = (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        )
        self._is_marking = True
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = True

    @torch.no_grad()
    def settle(self, model: nn.Module) -> None:
        if model in self._settled or not (held := layouts.held(model)):
            return
        self._settled.add(model)
        if self._is_marking:
            self._is_marking = False
            is_on, torch.utils.deterministic.fill_uninitialized_memory = self._before
            if torch.is_deterministic_algorithms_warn_only_enabled():  # or the script has chosen
                torch._C._set_deterministic_algorithms(is_on, warn_only=is_on)
        marked = [one for one in held if _is_marked(one.weight().local)]
        for one in marked:
            self.weights |= {(id(module), name) for module, name in one.places}
            _memory(one.parameter).nan_to_num_(0)
        for _, module in layouts.modules(model):
            for name, buffer in module._buffers.items():
                if buffer is not None and _is_marked(_memory(buffer)):
                    self.buffers.add((id(module), name))
                    _memory(buffer).zero_()


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    tensor = getattr(tensor, "_local_tensor", tensor)
    return getattr(tensor, "_tensor", tensor).detach()


def _is_marked(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.is_meta or not tensor.numel():
        return False
    if tensor.dtype in (torch.int32, torch.int64):
        return bool((tensor == torch.iinfo(tensor.dtype).max).all())
    return tensor.is_floating_point() and tensor.element_size() > 1 and bool(tensor.isnan().all())
