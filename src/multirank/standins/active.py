"""The stand-ins that this rank has applied, so that a result can name them."""

from __future__ import annotations

from collections.abc import Callable

NAMES: set[str] = set()
LISTENERS: list[Callable[[str], None]] = []
"""Each is told of a stand-in at once, as the rank may crash before it returns."""


def note(name: str) -> None:
    if name not in NAMES:
        NAMES.add(name)
        for listener in LISTENERS:
            listener(name)
