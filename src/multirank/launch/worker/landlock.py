"""Has the kernel refuse every write outside some folders, which needs no privilege. Linux only."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from typing import Any

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_ASK_FOR_VERSION, _BENEATH_A_PATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WITH_TRUNCATION = 3
_WRITING = 0x7FF2  # write, remove, make, link and truncate: all but execute and read


def require() -> None:
    if _call(_CREATE, None, 0, _ASK_FOR_VERSION) < _WITH_TRUNCATION:
        raise OSError(errno.ENOSYS, "Landlock: older than Linux 6.2")


def allow_only(folders: Iterable[str]) -> None:
    """For this process and all that it starts, for good."""
    rules = _call(_CREATE, struct.pack("=Q", _WRITING), 8, 0)
    for folder in folders:
        opened = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, rules, _BENEATH_A_PATH, struct.pack("=Qi", _WRITING, opened), 0)
        os.close(opened)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call(_RESTRICT, rules, 0)
    os.close(rules)


def _call(*args: Any) -> int:
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in args]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*wide)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"Landlock: {os.strerror(code)}")
    return result
