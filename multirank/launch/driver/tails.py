"""Follows a file that a rank is printing to."""

from __future__ import annotations

import re
from pathlib import Path

_AT_ONCE = 2**20
_WHOLE_LINES = re.compile(rb"(?s).*[\r\n]")


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def lines(self, *, last: bool = False) -> list[str]:
        """The new ones. A rank that prints more than a terminal can show has some left out."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size == self._offset:
            return []
        skipped = max(0, size - self._offset - _AT_ONCE)
        with self._path.open("rb") as file:
            file.seek(self._offset + skipped)
            data = file.read(_AT_ONCE)
        if not last and not skipped:
            data = whole[0] if (whole := _WHOLE_LINES.match(data)) else b""
        self._offset += skipped + len(data)
        lines = [line.decode(errors="replace") for line in data.splitlines()]
        return [f"[... {skipped:,} bytes left out ...]"] * bool(skipped) + lines
