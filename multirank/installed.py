"""Which versions are installed, read from metadata so that nothing is imported."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import re
from pathlib import Path

PACKAGES = ("torch", "torchao", "transformers")


@functools.cache
def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {package: version(package) for package in PACKAGES}


def in_words() -> str:
    return ", ".join(f"{package} {found}" for package, found in versions().items() if found)


@functools.cache
def torch_commit() -> str | None:
    """The git commit that torch was built from."""
    try:
        path = importlib.metadata.distribution("torch").locate_file("torch/version.py")
        text = Path(str(path)).read_text()
    except (importlib.metadata.PackageNotFoundError, OSError):
        return None
    found = re.search(r"^git_version\b[^=]*=\s*(.+)$", text, re.MULTILINE)
    return str(ast.literal_eval(found[1])) if found else None
