"""What other processes print: kept in files, and cut to its head and tail for reports."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path

LIMIT = 64 * 1024
"""Bytes of one rank's stream that a report holds: half from the head, half from the tail."""

_LIBC = ctypes.CDLL(None)
_PUNCH_HOLE_KEEP_SIZE = 3


def read(path: Path, limit: int = LIMIT) -> str:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= limit:
                return _decode(file.read(size))
            head = file.read(limit // 2)
            file.seek(size - limit // 2)
            tail = file.read(limit // 2)
    except FileNotFoundError:
        return ""
    return f"{_decode(head)}\n[... {size - limit:,} bytes left out ...]\n{_decode(tail)}"


def tail(path: Path, lines: int = 30) -> str:
    return "\n".join(read(path).rstrip().splitlines()[-lines:])[-8000:]


def shorten(text: str, limit: int = LIMIT) -> str:
    """Also makes the text safe to encode: a message can hold lone surrogates."""
    if len(text) > limit:
        left_out = f"\n[... {len(text) - limit:,} characters left out ...]\n"
        text = text[: limit // 2] + left_out + text[-(limit // 2) :]
    return text.encode(errors="backslashreplace").decode()


def free_middle(path: Path) -> None:
    """Gives back the disk under what `read` leaves out, so that a printing loop cannot fill it."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError), path.open("r+b") as file:
        middle = os.fstat(file.fileno()).st_size - 2 * LIMIT
        if middle > 0:
            span = ctypes.c_int64(LIMIT), ctypes.c_int64(middle)
            _LIBC.fallocate(file.fileno(), _PUNCH_HOLE_KEEP_SIZE, *span)


def flush_c_streams() -> None:
    _LIBC.fflush(None)


def _decode(data: bytes) -> str:
    return data.decode(errors="replace")
