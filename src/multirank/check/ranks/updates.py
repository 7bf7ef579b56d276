"""Repeats the step of any optimizer on plain copies, and compares."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from multirank.check.ranks import trees
from multirank.check.ranks.peers import Peers
from multirank.oracle import compare, layouts, stepping, torchao
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Tensors

# An element's update depends on that element alone, so a shard can be stepped by itself.
_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_SET_BY_A_SCALER = ("grad_scale", "found_inf")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_container(optimizer: Optimizer) -> bool:
    """It only steps a list of others, which are followed in its place."""
    lists = (value for _, value in _attributes(optimizer) if isinstance(value, list | tuple))
    return any(isinstance(each, Optimizer) for value in lists for each in value)


def why_not_repeatable(optimizer: Optimizer) -> str:
    if any(isinstance(value, Optimizer) for _, value in _attributes(optimizer)):
        return "it wraps another optimizer"
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        return "it needs more than dense gradients"
    return ""


class UpdateCheck:
    """The reference starts from the optimizer's state at its first step, and then runs on alone."""

    def __init__(self, optimizer: Optimizer, names: dict[int, str], peers: Peers) -> None:
        self.real = optimizer
        self._peers = peers
        kind = type(optimizer)
        is_torchs = kind.__module__.startswith("torch.") and kind.__name__ in _ELEMENTWISE.split()
        self._by_shard = is_torchs or torchao.is_ours(optimizer)
        self.parameters = {names[id(p)]: p for p in parameters_of(optimizer) if id(p) in names}
        copies = stepping.copies_of(self._weights(), torchao.rounds_stochastically(optimizer))
        self._twins = {id(self.parameters[name]): twin for name, twin in copies.items()}
        self._reference = stepping.ReferenceOptimizer(self._twin(), copies)
        self._before: Tensors = {}
        self._expected: Tensors = {}

    def before_step(self) -> None:
        twin = self._reference.optimizer
        # Rank 0's settings, as shards that train at different rates would show nowhere else.
        settings = [_settings(group) for group in self.real.param_groups]
        for group, own, first in zip(
            twin.param_groups, settings, self._peers.gather(settings)[0], strict=True
        ):
            group.update(
                {
                    k: own[k] if torch.is_tensor(own[k]) and not own[k].is_cpu else v
                    for k, v in first.items()
                }
            )
            # Dynamo leaves this on in a step that it compiled. It changes no number, and demands
            # that the twin's count of steps be on a GPU.
            if group.get("capturable"):
                group.update(capturable=False, foreach=False)
        for name in _SET_BY_A_SCALER:
            vars(twin).pop(name, None)
            vars(twin).update({name: getattr(self.real, name)} if name in vars(self.real) else {})
        self._before = self._weights()
        gradients = {
            name: self._read(parameter.grad, parameter)
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
        }
        with torch.random.fork_rng({p.device for p in self.parameters.values() if p.is_cuda}):
            self._expected = self._reference.step(self._before, gradients)

    def after_step(self, step: int) -> Iterator[Gap]:
        return self._reference.gaps(step, self._before, self._weights(), self._expected)

    def hides_decay(self) -> bool:
        """Whether some weight decay is less than bf16 can show, in the run and the reference."""
        return not torchao.rounds_stochastically(self.real) and any(
            0 < float(group.get("lr") or 0) * float(group.get("weight_decay") or 0) < 2.0**-7
            and any(compare.precision_of(p.dtype) == "bf16" for p in group["params"])
            for group in self.real.param_groups
        )

    def _weights(self) -> Tensors:
        return {name: self._read(parameter) for name, parameter in self.parameters.items()}

    def _read(self, tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
        if self._by_shard or not layouts.is_dtensor(tensor):
            return layouts.local(tensor, like)
        return layouts.piece(tensor).whole.to(tensor.device)

    def _twin(self) -> Optimizer:
        """Made without its constructor, whose arguments are not known."""
        real = self.real
        twin = object.__new__(type(real))
        models = [value for _, value in _attributes(real) if isinstance(value, torch.nn.Module)]
        memo: dict[int, Any] = {id(model): model for model in models} | self._twins
        vars(twin).update({name: copy.deepcopy(value, memo) for name, value in _attributes(real)})
        hooks = [name for name in vars(real) if name.endswith("_hooks")]
        vars(twin).update({name: collections.OrderedDict() for name in hooks})
        if torchao.rounds_stochastically(real):
            twin.bf16_stochastic_round = False
        twin.param_groups = [
            _settings(group)
            | {"params": [self._twins[id(p)] for p in group["params"] if id(p) in self._twins]}
            for group in real.param_groups
        ]
        twin.state = collections.defaultdict(dict)
        for parameter in self.parameters.values():
            if state := real.state.get(parameter):
                twin.state[self._twins[id(parameter)]] = trees.mapped(state, self._read)
        return twin


def _attributes(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Less its parameters and state, its hooks, and the `step` that a scheduler puts on it."""
    for name, value in vars(optimizer).items():
        if name not in ("param_groups", "state", "step") and not name.endswith("_hooks"):
            yield name, value


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
