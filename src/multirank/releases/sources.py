"""A digest of the code that decides verdicts. A sweep resumes for as long as it stays the same."""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from multirank import suite

# These only read results, and have no say in what a test of the suite does.
_READERS = ("cli", "catalogue", "export", "releases", "results")
_FOR_THE_CATALOGUE = ("about", "workaround", "also", "provided", "upstream", "in_logs")
_DEFINITIONS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def digest(pytest_args: Sequence[str], here: bool) -> str:
    """Comments and layout do not count, nor do test files outside the paths that are named."""
    root = Path.cwd() if here else suite.root()
    named = [root / word.partition("::")[0] for word in pytest_args if word[:1] not in "-"]
    named = [path for path in named if os.path.exists(path)] or [root]  # Path raises on a long -k
    aside = [*(root / part for part in suite.BYSTANDERS), *(suite.PACKAGE / p for p in _READERS)]
    found = hashlib.sha256()
    for path in sorted({*_files(root), *([] if here else _files(suite.PACKAGE))}):
        is_aside = not here and any(map(path.is_relative_to, aside))
        is_unselected = path.name.startswith("test_") and not any(map(path.is_relative_to, named))
        if not (is_aside or is_unselected):
            found.update(_meaning(path, with_prose=here))
    return found.hexdigest()


def _files(folder: Path) -> Iterator[Path]:
    if (folder / "pyvenv.cfg").exists():
        return
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
            yield from _files(path)
        elif path.suffix == ".py" or path.name in suite.SETTINGS:
            yield path


def _meaning(path: Path, with_prose: bool) -> bytes:
    """In another project, a docstring may be a doctest."""
    if path.suffix != ".py":
        return path.read_bytes()
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # pytest will say so, if it is a file that matters
        return path.read_bytes()
    for node in () if with_prose else ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            node.body = [statement for statement in node.body if not _is_prose(statement)]
        elif isinstance(node, ast.Call):
            node.keywords = [k for k in node.keywords if k.arg not in _FOR_THE_CATALOGUE]
    return ast.dump(tree).encode()


def _is_prose(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
