"""Runs uv, which brings the user's own settings for indexes and certificates."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from multirank.base import machine
from multirank.base.errors import BadInput


class UvFailed(Exception):
    """The text is the end of what uv said."""

    def __init__(self, text: str, status: int = 2) -> None:
        super().__init__(text)
        self.found_nothing = status == 1
        """uv got its answers and no build suits; with any other status, it could not ask."""


def own_cache() -> Path | None:
    """The download cache that is ours to count and to empty; None if the user has chosen one."""
    return None if os.environ.get("UV_CACHE_DIR") else machine.cache() / "uv"


def run(*arguments: str, text: str = "") -> str:
    program = shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))
    if program is None:
        raise BadInput("this command makes environments with uv: pip install uv")
    cache = ["--cache-dir", str(own_cache())] if own_cache() else []
    done = subprocess.run(
        [program, "--quiet", *cache, *arguments], input=text, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise UvFailed(" ".join(done.stderr.split())[-400:], done.returncode)
    return done.stdout
