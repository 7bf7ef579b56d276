"""What each step starts from, after a checkpoint: in the run that goes on, and the resumed one.

A tensor is stood for by two numbers that do not depend on how the ranks share it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from multirank.check import journal
from multirank.check.journal import Entry, Orders, Paused, Snapshot
from multirank.check.ranks import steps, trees
from multirank.check.ranks.meeting import Meetings
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.recorder import Recorder
from multirank.check.ranks.updates import parameters_of
from multirank.launch.protocol import CallFolder
from multirank.oracle import layouts, torchao
from multirank.oracle.layouts import Held

Numbers = dict[str, list[float]]


class Snapshots:
    def __init__(
        self,
        orders: Orders,
        folder: CallFolder,
        recorder: Recorder,
        meetings: Meetings,
        write: Callable[[Entry], None],
    ) -> None:
        self._folder, self._recorder, self._meetings, self._write = (
            folder,
            recorder,
            meetings,
            write,
        )
        self._left = orders.steps if orders.resume else 0
        self._has_begun = orders.resume == "again"
        self._first: str | None = None
        self._inputs: Numbers = {}
        self._random: Numbers = {}
        self._buffers: Numbers = {}

    def before_forward(self, module: nn.Module, arguments: Any) -> None:
        if not self._left:
            return
        if not self._inputs:
            self._random = {"torch": _two(_random_state())}
            self._buffers = {
                f"{prefix}.{name}".lstrip("."): _two(buffer)
                for prefix, part in layouts.modules(module)
                for name, buffer in part._buffers.items()
                if name not in part._non_persistent_buffers_set and type(buffer) is torch.Tensor
            }
        for _, tensor in trees.tensors(arguments):
            self._inputs[f"input {len(self._inputs)}"] = _two(layouts.local(tensor))

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, number: int, samples: list[int]) -> None:
        recorder, key = self._recorder, self._recorder.key(optimizer)
        self._first = self._first or key
        if not self._left or key != self._first:
            return
        inputs, self._inputs = self._inputs, {}
        if not self._meetings.hold("snapshot"):
            self._left = 0
            return
        if not self._has_begun:
            if not any(0 < saved.step < number for saved in self._meetings.saves):
                return
            self._has_begun = True
            self._write(Paused())
            while not journal.copied(self._folder).exists():
                time.sleep(0.01)
        self._left -= 1
        held, peers = list(recorder.models.held.values()), recorder.peers()
        weights = layouts.wholes({one.name: one.weight() for one in held})
        state: Numbers = {}
        rates: Numbers = {}
        for each in sorted(recorder.stepping(), key=recorder.key):
            state |= _state(each, recorder.held(parameters_of(each)), peers)
            rates[recorder.key(each)] = steps.rates(each)
        parts = {
            "weights": {name: _two(value) for name, value in weights.items()},
            "buffers": self._buffers,
            "optimizer": state,
            "schedule": rates,
            "scaler": {"scale": [recorder.scale]},
            "random": self._random if recorder.draws_random_numbers else {},
            "samples": {"indices": [*map(float, samples)]},
            "inputs": inputs,
        }
        self._write(Snapshot(number, parts))


def _state(optimizer: Optimizer, held: list[Held], peers: Peers) -> Numbers:
    found: Numbers = {}
    flat: dict[str, float] = {}
    for one in {id(one.parameter): one for one in held}.values():
        piece = one.weight()
        is_flat = piece.gather is not None and not layouts.is_dtensor(one.parameter)
        for key, value in optimizer.state.get(one.parameter, {}).items():
            if not torch.is_tensor(value) or not value.dim():
                if isinstance(value, torch.Tensor | int | float):
                    found[key] = [max(float(value), *found.get(key, [0.0]))]
            elif is_flat or torchao.is_quantized(value):  # a sum of squares needs no layout
                part = layouts.local(value)
                part = part.dequantize() if torchao.is_quantized(value) else part
                flat[key] = flat.get(key, 0.0) + _two(part)[0]
            else:
                found[f"{key} of {one.name}"] = _two(layouts.piece(value).whole)
    position = next((one.weight().position for one in held), ())
    for theirs in dict(peers.gather((position, flat))).values():
        for key, total in theirs.items():
            found[key] = [found.get(key, [0.0])[0] + total]
    return found


def _random_state() -> torch.Tensor:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _two(tensor: torch.Tensor) -> list[float]:
    """The sum of its squares, and a sum in which each place has a weight of its own."""
    flat = tensor.detach().flatten().cpu().double().nan_to_num(0, 1, -1)
    places = torch.arange(len(flat), dtype=torch.float64, device="cpu").cos()
    return [float(flat @ flat), float(flat @ places)]
