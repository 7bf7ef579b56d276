"""What is cheap enough for every step, and needs no collective: checksums, rates and schedules."""

from __future__ import annotations

import os
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from multirank.check.checked import Seen
from multirank.check.journal import Entry, Passed, Stepped
from multirank.check.ranks import lines
from multirank.check.ranks.recorder import Recorder
from multirank.check.ranks.updates import parameters_of
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Piece


class Steps:
    def __init__(
        self, recorder: Recorder, write: Callable[[Entry], None], save: Callable[[], None]
    ) -> None:
        self._recorder, self._write, self._save = recorder, write, save
        self._seen: Seen = recorder.seen
        self.schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._taken: Counter[str] = Counter()
        self._skipped = 0
        self._passes = 0
        self._passes_at_step: dict[str, int] = {}
        self._after: dict[str, tuple[Held, Piece]] = {}
        self._writing: list[str] = []
        self._overwritten = self._forward_line = ""
        self._has_noted = self._had_state = False
        self._rates: dict[str, list[float]] = {}
        self._ticks: dict[str, list[int]] = {}

    @property
    def last(self) -> int:
        return max(self._taken.values(), default=0) + self._skipped

    def number(self, optimizer: Optimizer) -> int:
        """Of its next step, as the script counts: a new optimizer goes on from the old one."""
        return max(map(self._taken.__getitem__, self._names(optimizer))) + self._skipped + 1

    def _names(self, optimizer: Optimizer) -> list[str]:
        held = self._recorder.held(parameters_of(optimizer))
        return [self._recorder.key(optimizer), *(one.name for one in held)]

    def is_real(self, optimizer: Optimizer) -> bool:
        """A step that follows no backward pass only sets up state."""
        return self._passes > self._passes_at_step.get(self._recorder.key(optimizer), 0)

    def after_backward(self) -> None:
        self._passes += 1
        self._write(Passed())

    def after_scaler(self) -> None:
        self._skipped += self._passes > max(self._passes_at_step.values(), default=0)

    def before_forward(self) -> None:
        self._forward_line = lines.here()
        after, self._after = self._after, {}
        pairs = [(piece.local, one.weight().local) for one, piece in after.values()]
        changed = [(a, b) for a, b in pairs if a.shape == b.shape and not torch.equal(a, b)]
        if after:
            self._recorder.writes.stop()
        size = sum(float((b.double() - a).square().sum()) for a, b in changed) ** 0.5
        if not size > 0:
            return
        self._overwritten = self._writing[-1] if self._writing else self._forward_line
        if not self._has_noted:
            self._has_noted = True
            whole = sum(float(a.double().square().sum()) for a, _ in pairs) ** 0.5 or 1
            self._note(
                f"weights are overwritten between steps {self.last} and {self.last + 1}, by "
                f"{100 * size / whole:.2g}%, {'at' if self._writing else 'before'} "
                f"{self._overwritten}"
            )

    def before_step(self, optimizer: Optimizer) -> None:
        self._had_state = any(optimizer.state.values())

    def after_step(self, optimizer: Optimizer) -> None:
        key, number = self._recorder.key(optimizer), self.number(optimizer)
        for name in self._names(optimizer):
            self._taken[name] = number - self._skipped
        self._passes_at_step[key] = self._passes
        pieces = {o.name: (o, o.weight()) for o in self._recorder.held(parameters_of(optimizer))}
        self._after |= pieces
        counts = [state.get("step") for state in optimizer.state.values() if type(state) is dict]
        count = max((float(count) for count in counts if count is not None), default=None)
        sums = {
            n: (str(piece.position), _checksum(piece.local)) for n, (_, piece) in pieces.items()
        }
        now, had_state = rates(optimizer), self._had_state or not any(optimizer.state.values())
        where = self._overwritten, self._forward_line
        self._write(Stepped(key, number, lines.here(), now, had_state, count, sums, *where))
        self._overwritten = ""
        self._follow_schedule(optimizer, key, number, max(now, default=0.0))
        parameters = [one.parameter for one, _ in self._after.values()]
        self._writing = self._recorder.writes.start(lambda: parameters)

    def _follow_schedule(self, optimizer: Optimizer, key: str, number: int, rate: float) -> None:
        """accelerate steps a schedule once for each rank, so it must be made that much longer."""
        ranks, own = int(os.environ["WORLD_SIZE"]), {id(p) for p in parameters_of(optimizer)[:1]}
        driving = [s for s in self.schedulers if id(parameters_of(s.optimizer)[0]) in own]
        if ranks == 1 or not driving or self._ticks.get(key) == []:
            return
        ticks, past = self._ticks.setdefault(key, []), self._rates.setdefault(key, [])
        ticks.append(max(scheduler.last_epoch for scheduler in driving))
        past.append(rate)
        if len(ticks) > 1 and ticks[-1] - ticks[-2] != ranks:
            ticks.clear()
        elif len(ticks) == 3:
            self._note(f"the schedule is stepped {ranks} times in each step, once for each rank")
        restarts = any(isinstance(s, lr_scheduler.CosineAnnealingWarmRestarts) for s in driving)
        if ticks and not restarts and (end := _end_of_decay(past)) is not None:
            text = (
                f"the schedule ran out at step {number - len(past) + end + 1}, with a rate of "
                f"{past[end]:.3g}, and training goes on. It is stepped {ranks} times in each step."
            )
            reason = f"each rank steps it. Give it {ranks} times the steps, or step it once"
            gap = Gap(number, "schedule", "the optimizer", 1, allowed=0, reason=reason, text=text)
            self._seen.gaps.append(replace(gap, line=self._seen.optimizer_line))
            self._save()
            ticks.clear()

    def _note(self, text: str) -> None:
        self._seen.notes.add(text)
        self._save()


def _end_of_decay(past: list[float]) -> int | None:
    """Where a rate that fell in step after step stopped falling, if that is long enough ago."""
    end = (len(past) - 1) * 2 // 3
    for at in (at for at in (end, end - 1) if at >= 2 and len(past) - at > 2):
        if past[at - 2] > past[at - 1] > past[at] <= min(past[at:]):
            is_restart = past[at + 1] > (past[at] + max(past)) / 2
            return None if is_restart else at
    return None


def rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _checksum(tensor: torch.Tensor) -> int:
    if type(tensor) is not torch.Tensor or not tensor.numel():
        return 0
    return zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
