"""Which line of the script is running, and which of its lines change some tensors."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from multirank.base import places

_NOT_A_PLACE = ("torch.", "multirank.", "contextlib")


def _frames() -> Iterator[FrameType]:
    """The main thread's, innermost first: on a GPU, backward has a thread of its own."""
    frame: FrameType | None = sys._getframe()
    if threading.current_thread() is not threading.main_thread():
        frame = sys._current_frames()[threading.main_thread().ident or 0]
    while frame:
        yield frame
        frame = frame.f_back


def _named(frame: FrameType) -> str:
    return places.line(frame.f_code.co_filename, frame.f_lineno or 0)


def here() -> str:
    return next((_named(f) for f in _frames() if places.is_own(f.f_code.co_filename)), "")


def path() -> tuple[str, ...]:
    """Every line that has led here, in libraries too."""
    outside = (f for f in _frames() if not f.f_globals.get("__name__", "").startswith(_NOT_A_PLACE))
    return tuple(f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in outside)


class Writes:
    """Looks at the tensors after each line of the functions that the script is in.

    A tracer sees `.data` and libraries' writes alike, and changes nothing that torch does.
    """

    def __init__(self) -> None:
        self._tensors: Callable[[], Iterable[torch.Tensor | None]] | None = None
        self._found: list[str] = []
        self._state: object = None
        self._line = ""
        self._is_paused = True
        self._on_line = torch._dynamo.disable(self._traced)

    def start(self, tensors: Callable[[], Iterable[torch.Tensor | None]]) -> list[str]:
        """While paused. Returns the list that the lines are added to, until the next start."""
        self._tensors, self._found = tensors, []
        return self._found

    def stop(self) -> None:
        self._tensors = None

    def pause(self) -> None:
        if not self._is_paused:
            sys.settrace(None)
            self._is_paused = True
            self._look()

    def resume(self) -> None:
        if not self._tensors or sys.gettrace():  # a debugger's, or coverage's
            return
        self._is_paused, self._line = False, here()
        self._state = self._read()
        for frame in reversed(list(_frames())):
            if frame.f_code.co_name in ("compile_wrapper", "_fn"):
                break  # dynamo's: what lies within may be its own code
            if places.is_own(frame.f_code.co_filename):
                frame.f_trace = self._on_line
        sys.settrace(_no_other_frame)

    def _traced(self, frame: FrameType, event: str, _: Any) -> Any:
        self._look()
        self._line = _named(frame.f_back or frame) if event == "return" else _named(frame)
        return self._on_line

    def _look(self) -> None:
        if (state := self._read()) != self._state:
            self._state = state
            self._found.append(self._line)

    def _read(self) -> object:
        with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
            there = [t for t in (self._tensors or list)() if t is not None]
            ends = [getattr(t, "_local_tensor", t).detach() for t in there[:1] + there[-1:]]
            ends = [t for t in ends if type(t) is torch.Tensor and t.untyped_storage().size()]
            values = [repr(t.reshape(-1)[:256].sum().item()) for t in ends]
            return [(id(t), t._version) for t in there], values
        return None


def _no_other_frame(*_: Any) -> None:
    return None
