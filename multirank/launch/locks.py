"""File locks that the system releases when their holder dies."""

from __future__ import annotations

import fcntl
from pathlib import Path
from typing import BinaryIO


def take(path: Path) -> BinaryIO | None:
    """The lock, held until it is closed; or None if it is taken."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def wait_for(path: Path) -> BinaryIO:
    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file
