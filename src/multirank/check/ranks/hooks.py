"""Each call into torch that the oracle must know of, and what it does about it.

Each generator yields where the call runs. It gets the arguments by name, and may change them.
"""

from __future__ import annotations

import contextlib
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
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from multirank.check import journal
from multirank.check.checked import Seen
from multirank.check.journal import Compared, Entry, Orders
from multirank.check.ranks import checkpoints, forward, lines, locate, needs, updates
from multirank.check.ranks.collectives import Log
from multirank.check.ranks.gate import Around, Gate
from multirank.check.ranks.meeting import Meetings
from multirank.check.ranks.recorder import Recorder
from multirank.check.ranks.samples import Samples
from multirank.check.ranks.snapshots import Snapshots
from multirank.check.ranks.steps import Steps
from multirank.check.ranks.unset import Unset
from multirank.check.ranks.watcher import Watcher
from multirank.check.ranks.witness import Witness
from multirank.launch.protocol import CallFolder
from multirank.oracle import reference
from multirank.oracle.mismatch import NotChecked
from multirank.standins import needed

_SETATTR = nn.Module.__setattr__


class Hooks:
    _judge: Watcher | Witness | None
    """None once no more steps are compared in full."""

    def __init__(
        self,
        orders: Orders,
        folder: CallFolder,
        seen: Seen,
        write: Callable[[Entry], None],
        save: Callable[[], None],
        end: Callable[[NotChecked | None], NoReturn],
    ) -> None:
        def stop(why: NotChecked | None = None) -> NoReturn:
            save()
            end(why)

        def stop_comparing() -> None:
            self._judge = None
            save()
            write(Compared())

        self._seen, self._write, self._save, log = seen, write, save, Log(write)
        recorder = self._recorder = Recorder(seen, log)
        meetings, handover = Meetings(folder, write, log.made), journal.handover(folder)
        self._unset, self._samples = Unset(), Samples(write)
        self._steps = Steps(recorder, write, save)
        self._snapshots = Snapshots(orders, folder, recorder, meetings, write)
        self._judge = (
            Witness(recorder, orders.steps, handover, stop)
            if orders.is_witness
            else Watcher(recorder, orders.steps, meetings, self._unset, handover, stop_comparing)
        )
        self._is_witness = orders.is_witness
        self._gate = Gate(self._before_forward, stop, self._on_busy, log.muted)
        self._open_steps = 0
        self._counts = False
        self._order = 2.0

    def install(self) -> None:
        def noting_sizes(module: nn.Module, name: str, value: Any) -> None:
            self._recorder.models.about_to_set(module, name, value)
            _SETATTR(module, name, value)

        def noting_buffers(wrapper: DistributedDataParallel) -> None:
            sync_buffers(wrapper)
            self._gate.own(self._recorder.buffers_were_synced)

        nn.Module.__setattr__ = noting_sizes
        sync_buffers = DistributedDataParallel._sync_buffers
        DistributedDataParallel._sync_buffers = torch._dynamo.disable(noting_buffers)
        self._recorder.log.install()
        self._samples.install()
        checkpoints.follow(self._write, lambda: self._steps.last)
        register_optimizer_step_pre_hook(torch._dynamo.disable(self._before_step))
        register_optimizer_step_post_hook(torch._dynamo.disable(self._after_step))
        hooked: list[tuple[Any, str, Around]] = [
            (torch.distributed, "init_process_group", self._joining),
            (DistributedDataParallel, "__init__", self._wrapping),
            (fsdp.FullyShardedDataParallel, "__init__", self._wrapping),
            (fsdp2, "fully_shard", self._wrapping),
            (parallel, "parallelize_module", self._wrapping),
            (_PipelineStageBase, "__init__", self._staging),
            (torch.autograd, "backward", self._backward),
            (Optimizer, "add_param_group", self._adding_a_group),
            (LRScheduler, "__init__", self._scheduling),
        ]
        while_comparing: list[tuple[Any, str, Around]] = [
            (_PipelineStageBase, "scale_grads", self._reducing),
            (_PipelineStageBase, "perform_reduce_grad", self._reducing),
            (_PipelineStageBase, "backward_weight_one_chunk", self._splitting_backward),
            (torch.autograd, "grad", self._differentiating),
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
        hooked += [(*call[:2], self._if_comparing(call[2])) for call in while_comparing]
        self._gate.follow(hooked)

    def _if_comparing(self, around: Around) -> Around:
        return lambda arguments: around(arguments) if self._judge else iter([None])

    def _on_busy(self, busy: bool) -> None:
        self._recorder.note_exchanges(not busy and self._judge is not None)
        (self._recorder.writes.pause if busy else self._recorder.writes.resume)()

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None]:
        nn.Module.__setattr__ = _SETATTR  # the model is built, and dynamo may now trace it
        graphs, recorder, recorded = counters["stats"]["unique_graphs"], self._recorder, None
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        around = contextlib.ExitStack()
        if self._judge and not self._seen.steps:
            self._unset.settle(module)
        if trains:
            self._steps.before_forward()
            self._snapshots.before_forward(module, (args, kwargs))
        self._samples.before_forward(forward.rows((args, kwargs)) if trains else None)
        if self._judge and trains:
            recorded = recorder.begin_forward(module, args, kwargs)
            if recorder.is_locating:
                modules = recorded.reference.modules
                recorded.inner_outputs = around.enter_context(locate.outputs_of(modules))
        elif self._judge and not self._is_witness:
            recorder.used(module)
        if self._is_witness:  # which is not asked about the model, so compiling it is only slow
            around.enter_context(reference.eager())

        def after_forward(result: Any) -> None:
            around.close()
            if counters["stats"]["unique_graphs"] > graphs:
                self._seen.features.add("compile")
            if recorded is not None:
                recorder.end_forward(recorded, result)

        return after_forward

    def _joining(self, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        needs.after_joining()

    def _wrapping(self, arguments: dict[str, Any]) -> Iterator[None]:
        given = arguments["module"]
        modules = given if isinstance(given, list) else [given]
        needs.before_wrapping(arguments)
        modules = modules if self._judge else []
        begun = [self._recorder.wrapping.begin(module) for module in modules]
        yield
        for module, before in zip(modules, begun, strict=True):
            wrapped = arguments.get("self", module)
            self._recorder.wrapping.end(wrapped, before, is_in_place=wrapped is module)
            self._recorder.models.add(wrapped)
            with torch.device("cpu"):  # its probes, where the script builds on the meta device
                needs.after_wrapping(wrapped)

    def _staging(self, arguments: dict[str, Any]) -> Iterator[None]:
        self._recorder.stages[id(arguments["submodule"])] = arguments["stage_index"]
        self._seen.wrappers.add("pipeline")
        needed.by("pipeline")
        yield

    def _reducing(self, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        if "grad_scale_factor" in arguments:
            self._recorder.divided(arguments["self"].stage_index, arguments["grad_scale_factor"])
        self._recorder.backward_ended()

    def _scheduling(self, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        self._steps.schedulers.add(arguments["self"])

    def _splitting_backward(self, arguments: dict[str, Any]) -> Iterator[None]:
        raise NotChecked(
            "the schedule splits backward in two, as zero-bubble schedules do. Check the run with "
            "GPipe or 1F1B"
        )
        yield

    def _backward(self, arguments: dict[str, Any]) -> Iterator[None]:
        tensors = _listed(arguments["tensors"])
        gradients = arguments.get("grad_tensors")
        gradients = [None] * len(tensors) if gradients is None else _listed(gradients)
        if self._judge and arguments.get("inputs") is not None:
            raise NotChecked("backward(inputs=...) gives gradients to some parameters only")
        with contextlib.ExitStack() as stack:
            if self._judge:
                stack.enter_context(self._recorder.backward(tensors, gradients))
            if self._is_witness:  # what it recomputes must be as in its forward pass
                stack.enter_context(reference.eager())
            yield
        self._steps.after_backward()
        if self._judge:
            self._judge.after_backward()

    def _differentiating(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments.get("create_graph"):
            self._recorder.differentiated(_listed(arguments["outputs"]))
        yield

    def _adding_a_group(self, arguments: dict[str, Any]) -> Iterator[None]:
        self._recorder.optimizers.add(arguments["self"])
        self._seen.optimizer_line = self._seen.optimizer_line or lines.here()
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
        edits = self._recorder.edits
        edits.clipped = edits.read(self._recorder.models.held.values())

    def _scaling(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments["self"].is_enabled():
            self._seen.features.add("loss scaling")
            self._recorder.scale = arguments["self"].get_scale()
        yield

    def _unscaling(self, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        held = self._recorder.held(updates.parameters_of(arguments["optimizer"]))
        self._recorder.edits.unscaled |= {one.name for one in held}

    def _updating_the_scale(self, arguments: dict[str, Any]) -> Iterator[None]:
        if arguments["self"].is_enabled():
            self._recorder.take()  # of a step that the scaler skipped
            self._steps.after_scaler()
        yield

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if updates.is_container(optimizer):
            return None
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
        self._counts = not is_skipped and self._gate.own(self._prepare, optimizer)
        self._open_steps = 1  # a step of the reference that raised was never closed

    def _prepare(self, optimizer: Optimizer) -> bool:
        if not self._steps.is_real(optimizer):
            return False
        number = self._steps.number(optimizer)
        self._snapshots.before_step(optimizer, number, self._samples.trained)
        self._steps.before_step(optimizer)
        if self._judge:
            self._seen.asked_for |= needs.wrappers_asked_for()
            self._judge.before_step(optimizer, number)
        return True

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if updates.is_container(optimizer):
            return
        if self._open_steps == 1:
            if self._counts:
                self._gate.own(self._conclude, optimizer)
            self._gate.set_busy(False)
        self._open_steps -= 1

    def _conclude(self, optimizer: Optimizer) -> None:
        self._steps.after_step(optimizer)
        if self._judge:
            self._judge.after_step(optimizer)
            self._save()


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
