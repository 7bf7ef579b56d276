"""What is to be checked, and how: the options of the command, and of `torchrun.check`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from multirank.base.errors import BadCall
from multirank.check import findings
from multirank.launch import payload
from multirank.launch.driver import caller
from multirank.launch.options import MAX_NPROC, Options
from multirank.launch.protocol import Script

Target = Callable[..., object] | str | os.PathLike[str]
WRAPPERS = ("DDP", "FSDP", "FSDP1", "FSDP2", "HSDP", "TP", "pipeline", "experts")


@dataclass(frozen=True)
class Choices:
    nproc: int = 2
    steps: int = 3
    timeout: float = Options.timeout
    watch: float = 10.0
    """Seconds for which later steps are watched."""
    allow: Sequence[str] = ()
    expect: Sequence[str] = ()
    resume: bool = False
    resume_args: Sequence[str] = ()
    resume_nproc: int | None = None
    plain_cpu: bool = False
    write_in_place: bool = False

    def validate(self, nodes: int, dashes: str = "") -> None:
        __tracebackhide__ = True
        caller.check_whole(f"{dashes}nproc", self.nproc, 1, MAX_NPROC * nodes)
        caller.check_whole(f"{dashes}steps", self.steps, 1, 10**6)
        if self.resume_nproc is not None:
            caller.check_whole(f"{dashes}resume-nproc", self.resume_nproc, 1, MAX_NPROC * nodes)
        for name, seconds in (("timeout", self.timeout), ("watch", self.watch or 1)):
            if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
                raise BadCall(f"{dashes}{name} must be a positive number of seconds, not {seconds}")
        findings.validate(self.allow)
        for word in self.expect:
            if word.upper() not in map(str.upper, WRAPPERS):
                raise BadCall(f"{dashes}expect takes one of {', '.join(WRAPPERS)}, not {word!r}")
        if self.resume and self.write_in_place:
            raise BadCall("resuming needs the scratch folder, and cannot write in place")


def script_or_call(
    given: Target, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Script | None, bytes]:
    """The script, or else the payload."""
    __tracebackhide__ = True
    if callable(given):
        return None, payload.dump_call(given, args, kwargs)
    if not isinstance(given, str | os.PathLike):
        raise BadCall(f"check needs a function or the path of a script, not {given!r}")
    found = caller.script(given, args)
    if kwargs:
        raise BadCall(f"a script takes no keyword arguments, and was given {', '.join(kwargs)}")
    return found, b""
