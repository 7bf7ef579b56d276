"""Finds the suite's files that a test imports, and frees them of pytest and multirank."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_HARNESS = re.compile(
    r"^( *)(?:import (pytest|multirank)$|from (?:pytest|multirank) )", re.MULTILINE
)


def needed_by(source: str, root: Path) -> dict[Path, str]:
    """Each file below `root` that the source imports, directly or not, by its path from there."""
    found: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        for path in _imported(waiting.pop(), root):
            if path not in found:
                found[path] = freed((root / path).read_text())
                waiting.append(found[path])
    return found


def freed(source: str) -> str:
    return _HARNESS.sub(
        lambda m: m[1] + (f"import standalone as {m[2]}" if m[2] else "from standalone "), source
    )


def _imported(source: str, root: Path) -> Iterator[Path]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    for parts in (name.split(".") for name in names):
        for count in range(1, len(parts) + 1):
            module = Path(*parts[:count])
            for path in (module.with_suffix(".py"), module / "__init__.py"):
                if (root / path).is_file():
                    yield path
