"""Tells the user's own code from libraries, and names a line of it."""

from __future__ import annotations

import functools
import linecache
import os
import sysconfig
from pathlib import Path

_NEVER_THEIRS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
PACKAGES: list[str] = []
"""The folders of installed packages that count as the user's, as one that `-m` runs does."""


@functools.cache
def is_own(file: str) -> bool:
    if file.startswith(tuple(PACKAGES)):
        return True
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (is_installed or file.startswith(("<", *_NEVER_THEIRS)) or "torchinductor" in file)


@functools.cache
def line(file: str, number: int) -> str:
    """Such as `train.py:12: loss.backward()`."""
    source = linecache.getline(file, number).strip()
    short = os.path.relpath(file) if file.startswith(os.getcwd() + os.sep) else file
    return f"{short}:{number}" + (f": {source[:100]}" if source else "")
