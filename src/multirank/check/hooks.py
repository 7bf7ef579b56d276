"""Each call into torch that the oracle must know of, and what it does about it.

Each generator yields where the call runs. It gets the arguments by name, and may change them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import fsdp
from torch.distributed._composable import fsdp as fsdp2
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.pipelining.stage import _PipelineStageBase
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from multirank.check import needs, updates
from multirank.check.gate import Around, Gate
from multirank.check.watcher import Watcher
from multirank.oracle.mismatch import NotChecked
from multirank.standins import needed

_SETATTR = nn.Module.__setattr__


class Hooks:
    def __init__(self, watcher: Watcher, give_up: Callable[[NotChecked], NoReturn]) -> None:
        self._watcher, self._recorder = watcher, watcher.recorder
        self._gate = Gate(self._before_forward, give_up)
        self._open_steps = 0
        self._counts = False
        self._order = 2.0

    def install(self) -> None:
        def noting_sizes(module: nn.Module, name: str, value: Any) -> None:
            self._recorder.models.about_to_set(module, name, value)
            _SETATTR(module, name, value)

        nn.Module.__setattr__ = noting_sizes
        register_optimizer_step_pre_hook(torch._dynamo.disable(self._before_step))
        register_optimizer_step_post_hook(torch._dynamo.disable(self._after_step))
        hooked: list[tuple[Any, str, Around]] = [
            (torch.distributed, "init_process_group", self._joining),
            (DistributedDataParallel, "__init__", self._wrapping),
            (fsdp.FullyShardedDataParallel, "__init__", self._wrapping),
            (fsdp2, "fully_shard", self._wrapping),
            (parallel, "parallelize_module", self._wrapping),
            (_PipelineStageBase, "__init__", self._staging),
            (_PipelineStageBase, "scale_grads", self._dividing),
            (_PipelineStageBase, "backward_weight_one_chunk", self._splitting_backward),
            (torch.autograd, "backward", self._backward),
            (torch.autograd, "grad", self._differentiating),
            (Optimizer, "add_param_group", self._adding_a_group),
            (Optimizer, "zero_grad", self._zeroing),
            (nn.Module, "zero_grad", self._zeroing),
            (nn.utils, "get_total_norm", self._taking_a_norm),
            (nn.utils, "clip_grad_norm_", self._clipping),
            (nn.utils, "clip_grads_with_norm_", self._clipping),
            (nn.utils, "clip_grad_value_", self._clipping),
            (fsdp.FullyShardedDataParallel, "clip_grad_norm_", self._clipping),
        ]
        for scaler in (torch.amp.GradScaler, ShardedGradScaler):
            hooked += [(scaler, "scale", self._scaling), (scaler, "unscale_", self._unscaling)]
            hooked += [(scaler, "update", self._updating_the_scale)]
        self._gate.follow(hooked)

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None]:
        nn.Module.__setattr__ = _SETATTR  # the model is built, and dynamo may now trace it
        graphs, forward = counters["stats"]["unique_graphs"], None
        if torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            forward = self._recorder.begin_forward(module, args, kwargs)

        def after_forward(result: Any) -> None:
            if counters["stats"]["unique_graphs"] > graphs:
                self._watcher.seen.features.add("compile")
            if forward is not None:
                self._recorder.end_forward(forward, result)

        return after_forward

    def _joining(self, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        needs.after_joining()

    def _wrapping(self, arguments: dict[str, Any]) -> Iterator[None]:
        given = arguments["module"]
        modules = given if isinstance(given, list) else [given]
        needs.before_wrapping(arguments)
        begun = [self._recorder.wrapping.begin(module) for module in modules]
        yield
        for module, before in zip(modules, begun, strict=True):
            wrapped = arguments.get("self", module)
            self._recorder.wrapping.end(wrapped, before, is_in_place=wrapped is module)
            self._recorder.models.add(wrapped)
            needs.after_wrapping(wrapped)

    def _staging(self, arguments: dict[str, Any]) -> Iterator[None]:
        self._recorder.stages[id(arguments["submodule"])] = arguments["stage_index"]
        self._watcher.seen.wrappers.add("pipeline")
        needed.by("pipeline")
        yield

    def _dividing(self, arguments: dict[str, Any]) -> Iterator[None]:
        self._recorder.divided(arguments["self"].stage_index, arguments["grad_scale_factor"])
        yield

    def _splitting_backward(self, arguments: dict[str, Any]) -> Iterator[None]:
        raise NotChecked(
            "the schedule splits backward in two, as zero-bubble schedules do. Check the run with "
            "GPipe or 1F1B"
        )
        yield

    def _backward(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments.get("inputs") is not None:
            raise NotChecked("backward(inputs=...) gives gradients to some parameters only")
        tensors = _listed(arguments["tensors"])
        gradients = arguments.get("grad_tensors")
        gradients = [None] * len(tensors) if gradients is None else _listed(gradients)
        with self._recorder.backward(tensors, gradients):
            yield

    def _differentiating(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments.get("create_graph"):
            self._recorder.differentiated(_listed(arguments["outputs"]))
        yield

    def _adding_a_group(self, arguments: dict[str, Any]) -> Iterator[None]:
        self._recorder.optimizers.add(arguments["self"])
        yield

    def _zeroing(self, arguments: dict[str, Any]) -> Iterator[None]:
        owner = arguments["self"]
        is_module = isinstance(owner, nn.Module)
        self._recorder.zero_grad(owner.parameters() if is_module else updates.parameters_of(owner))
        yield

    def _taking_a_norm(self, arguments: dict[str, Any]) -> Iterator[None]:
        self._order = float(arguments.get("norm_type", 2))
        yield

    def _clipping(self, arguments: dict[str, Any]) -> Iterator[None]:
        if "self" in arguments:
            parameters = list(arguments["self"].parameters())
        else:
            parameters = arguments["parameters"] = _listed(arguments["parameters"])
        if "clip_value" in arguments:
            self._recorder.clip(parameters, float(arguments["clip_value"]), None)
        else:
            norm = arguments.get("total_norm")
            order = float(arguments.get("norm_type", 2 if norm is None else self._order))
            self._recorder.clip(parameters, float(arguments["max_norm"]), order, norm)
        yield

    def _scaling(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments["self"].is_enabled():
            self._watcher.seen.features.add("loss scaling")
            self._recorder.scale = arguments["self"].get_scale()
        yield

    def _unscaling(self, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        held = self._recorder.held(updates.parameters_of(arguments["optimizer"]))
        self._recorder.edits.unscaled |= {one.name for one in held}

    def _updating_the_scale(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments["self"].is_enabled():
            self._recorder.take()  # of a step that the scaler skipped
        yield

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._open_steps += 1
        if self._open_steps > 1:  # the reference's, or that of an optimizer inside this one
            return None
        if self._gate.is_busy:
            self._gate.give_up(NotChecked("an optimizer takes its step inside forward or backward"))
        self._gate.set_busy(True)
        self._counts, closure = False, args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            self._begin_step(optimizer)
            return None

        def followed_closure() -> Any:
            with self._gate.busy(self._counts):
                loss = closure()
            if not self._counts:
                self._begin_step(optimizer)
            return loss

        return (optimizer,), kwargs | {"closure": followed_closure}

    def _begin_step(self, optimizer: Optimizer) -> None:
        is_skipped = bool(getattr(optimizer, "found_inf", False))  # by a fused step, for a scaler
        self._counts = not is_skipped and self._gate.own(self._watcher.before_step, optimizer)
        self._open_steps = 1  # a step of the reference that raised was never closed

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._open_steps == 1:
            if self._counts:
                self._gate.own(self._watcher.after_step, optimizer)
            self._gate.set_busy(False)
        self._open_steps -= 1


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
