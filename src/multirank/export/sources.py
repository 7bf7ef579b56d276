"""Finds the files that a test imports, and frees them of pytest and multirank.

Those of multirank's own that it needs, such as the oracle, go along as the package `harness`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from multirank import suite

_PART_OF_THE_HARNESS = re.compile(r"^( *)from multirank\.", re.MULTILINE)
_NAMES_OF_THE_HARNESS = re.compile(r"^( *)from multirank import ([\w, ]+)$", re.MULTILINE)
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
                is_left_out = path == Path("harness/__init__.py")  # which loads the launcher
                found[path] = "" if is_left_out else freed(_original(path, root).read_text())
                waiting.append(found[path])
    return found


def freed(source: str) -> str:
    source = source.replace("from multirank.bugs.marker import", "from standalone import")
    source = _PART_OF_THE_HARNESS.sub(r"\1from harness.", source)
    source = _NAMES_OF_THE_HARNESS.sub(_modules_from_the_harness, source)
    return _HARNESS.sub(
        lambda m: m[1] + (f"import standalone as {m[2]}" if m[2] else "from standalone "), source
    )


def _modules_from_the_harness(found: re.Match[str]) -> str:
    """`from multirank import a, B` may name modules, which go along, and public names."""
    lines = []
    for name in map(str.strip, found[2].split(",")):
        path = suite.PACKAGE / name.split()[0]
        is_module = path.is_dir() or path.with_suffix(".py").is_file()
        lines.append(f"{found[1]}from {'harness' if is_module else 'multirank'} import {name}")
    return "\n".join(lines)


def _original(path: Path, root: Path) -> Path:
    return suite.PACKAGE.joinpath(*path.parts[1:]) if path.parts[0] == "harness" else root / path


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
                if _original(path, root).is_file():
                    yield path
