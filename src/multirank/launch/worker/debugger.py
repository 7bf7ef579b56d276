"""pdb on a rank. What it prints and reads goes through the call's folder to pytest's terminal."""

from __future__ import annotations

import io
import os
import pdb
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from multirank.launch import channel, protocol
from multirank.launch.protocol import Event, Reply

_PAUSE = 0.02


class Terminal(io.StringIO):
    def __init__(self, replies: Path, tell: Callable[[Event], None]) -> None:
        super().__init__()
        self._replies = channel.Reader[Reply](replies, Reply)
        self._tell = tell

    def serve_breakpoints(self) -> None:
        """`breakpoint()` calls `pdb.set_trace`, unless PYTHONBREAKPOINT says otherwise."""

        def set_trace(*, header: str | None = None, **_: Any) -> None:
            if header is not None:
                print(header, file=self)
            _Debugger(self).set_trace(sys._getframe(1))

        pdb.set_trace = set_trace

    def offer_post_mortem(self, trace: types.TracebackType | None) -> None:
        self._next_reply()
        debugger = _Debugger(self)
        debugger.reset()
        try:
            debugger.interaction(None, trace)
        finally:
            self._tell(protocol.Examined(quit=debugger.quitting))

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        self.hand_over(waits=True)
        reply = self._next_reply()
        return reply.line if isinstance(reply, protocol.Typed) else ""

    def hand_over(self, *, waits: bool) -> None:
        self._tell(protocol.Prompt(self.getvalue(), waits))
        self.seek(0)
        self.truncate()

    def _next_reply(self) -> Reply:
        while not (replies := self._replies.read()):
            time.sleep(_PAUSE)
        return replies[0]  # the driver sends one, and waits for what comes of it


class _Debugger(pdb.Pdb):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(stdin=terminal, stdout=terminal, nosigint=True)
        self.prompt = f"(Pdb rank {os.environ['RANK']}) "
        self._terminal = terminal

    def postloop(self) -> None:
        self._terminal.hand_over(waits=False)
