"""What this machine gives this process."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cache() -> Path:
    """Holds only what can be made again: built kernels, and environments of other releases."""
    if chosen := os.environ.get("MULTIRANK_CACHE"):
        return Path(chosen).absolute()
    import platformdirs  # here, as ranks and exported tests load this module for `cores` alone

    return platformdirs.user_cache_path("multirank")
