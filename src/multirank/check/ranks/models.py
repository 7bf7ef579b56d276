"""The models that a run has shown, and one name for each of their parameters."""

from __future__ import annotations

import re
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field

import torch
from torch import nn

from multirank.check.checked import Seen, some_of
from multirank.oracle import layouts, torchao
from multirank.oracle.layouts import Held, ddp, dtensor
from multirank.oracle.mismatch import NotChecked


@dataclass
class Models:
    seen: Seen
    held: dict[str, Held] = field(default_factory=dict)
    """Every parameter of a model that has run, by name."""
    went_round_ddp: bool = False
    is_called_in_parts: bool = False
    has_float8: bool = False
    _outermost: list[weakref.ref[nn.Module]] = field(default_factory=list)
    _first_sizes: MutableMapping[nn.Module, dict[str, int]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    wholes: dict[str, nn.Module] = field(default_factory=dict)
    """Each outermost model that has run, by what the names of its parameters begin with."""
    _prefixes: dict[int, str] = field(default_factory=dict)

    def about_to_set(self, module: nn.Module, name: str, value: object) -> None:
        if type(value) is int and type(before := vars(module).get(name)) is int:
            self._first_sizes.setdefault(module, {}).setdefault(name, before)

    def undivided_sizes(self) -> dict[nn.Module, dict[str, int]]:
        """Scripts often divide a number of heads by the TP ranks. One process has all of them."""
        ranks = max(len(one.tensor_peers) for one in self.held.values())
        return {
            module: {
                name: size for name, size in sizes.items() if size == vars(module)[name] * ranks
            }
            for module, sizes in self._first_sizes.items()
            if ranks > 1
        }

    def add(self, module: nn.Module) -> nn.Module:
        """Returns the outermost module that is known to contain this one."""
        known = [found for reference in self._outermost if (found := reference()) is not None]
        for other in known:
            if any(module is part for part in other.modules()):
                return other
        parts = {id(part) for part in module.modules()}
        self._outermost = [
            weakref.ref(m) for m in (*known, module) if m is module or id(m) not in parts
        ]
        return module

    def called(self, module: nn.Module) -> list[Held]:
        """The parameters of a module whose forward pass is about to run."""
        whole = self.add(module)
        inside = layouts.inside(whole)
        number = len(self._prefixes) + 1
        prefix = f"{type(inside).__name__}#{number}." if self._prefixes else ""
        prefix = self._prefixes.setdefault(id(inside), prefix)
        held, self.wholes[prefix] = layouts.held(whole), whole
        for one in held:
            one.name = prefix + one.name
            self.held[one.name] = one
        self._describe(whole, module, held)
        parts = {id(part) for _, part in layouts.modules(module)}
        return [one for one in held if any(id(owner) in parts for owner, _ in one.places)]

    def loose(self, parameter: torch.Tensor) -> Held:
        """A parameter that belongs to no module that has run, such as a temperature in the loss."""
        one = dtensor.hold(parameter, [])
        one.name = f"loose parameter {sum(not other.places for other in self.held.values()) + 1}"
        return self.held.setdefault(one.name, one)

    def _describe(self, whole: nn.Module, called: nn.Module, held: list[Held]) -> None:
        seen, wrappers, parts = self.seen, layouts.wrappers(whole), dict(layouts.modules(whole))
        seen.wrappers |= wrappers
        self.went_round_ddp |= "DDP" in wrappers - layouts.wrappers(called)
        self.is_called_in_parts |= layouts.inside(called) is not layouts.inside(whole)
        for wrapper in filter(ddp.is_wrapper, called.modules()):
            if any("powerSGD" in name for name in ddp.hook_names(wrapper)):
                raise NotChecked("PowerSGD changes gradients by design. Check the run without it")
        if any(one.is_experts for one in held):
            seen.wrappers.add("experts")
        if any(len(one.tensor_peers) > 1 and not one.is_experts for one in held):
            seen.wrappers.add("TP")
            self._switch_dropout_off(list(parts.values()))
        if layers := sum(map(torchao.is_float8, parts.values())):
            self.has_float8 = True
            linears = sum(isinstance(part, nn.Linear) for part in parts.values())
            seen.features.add(f"float8 in {layers} of {linears} linear layers")
            if experts := list(torchao.unconverted_experts(parts.items())):
                seen.notes.add(f"these experts were not converted to float8: {some_of(experts)}")
        if frozen := sum(not one.trainable for one in held):
            seen.features.add(f"{frozen} frozen parameters")
        if any(len(one.places) > 1 for one in held):
            seen.features.add("tied weights")
        if any(_is_local_batch_norm(part) for part in parts.values()):
            seen.not_compared.add(
                "batch norm's statistics, which each rank takes from its own data"
            )

    def _switch_dropout_off(self, modules: list[nn.Module]) -> None:
        """A mask on a split tensor is not a part of the mask that one process would draw."""
        for module in modules:
            for name, value in list(vars(module).items()):
                is_rate = re.search("drop", f"{type(module).__name__} {name}", re.IGNORECASE)
                if is_rate and isinstance(value, float) and 0 < value < 1:
                    setattr(module, name, 0.0)
                    self.seen.not_compared.add("dropout, which the check switches off under TP")


def _is_local_batch_norm(module: nn.Module) -> bool:
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and module.training and not isinstance(module, nn.SyncBatchNorm)
