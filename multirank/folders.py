"""Where multirank keeps things."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

from multirank.errors import BadInput

PACKAGE = Path(__file__).resolve().parent


def cache() -> Path:
    """Holds only what can be made again: built kernels, and environments of other releases."""
    if chosen := os.environ.get("MULTIRANK_CACHE"):
        return Path(chosen).absolute()
    return platformdirs.user_cache_path("multirank")


def suite() -> Path:
    """The suite: inside the package when installed from a wheel, beside it in a checkout."""
    packaged = PACKAGE / "suite"
    return packaged if packaged.is_dir() else PACKAGE.parent


def clone() -> Path:
    """The suite, for a command that changes it."""
    if suite() != PACKAGE.parent:
        raise BadInput("this changes the suite, so it needs a clone: pip install -e . in one")
    return suite()
