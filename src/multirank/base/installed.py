"""Which versions an `import` would get, found without importing anything."""

from __future__ import annotations

import ast
import csv
import functools
import importlib.metadata
import importlib.util
import json
import re
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import unquote, urlparse

PACKAGES = ("torch", "torchao", "transformers")
ALSO_RECORDED = ("accelerate", "peft")
UNKNOWN = "unknown"
"""The version of a source tree that states none, and hides an installed release."""


@functools.cache
def version(package: str) -> str | None:
    """Metadata counts only if it describes the code that comes first on `sys.path`."""
    listed = list(importlib.metadata.distributions(name=package))
    module = _module(package)
    if module is None:  # its module may have another name, unless it is one of those we know
        return listed[0].version if listed and package not in PACKAGES else None
    stated = _stated(module, "__version__")
    owners = [d for d in listed if _owns(d, module)]
    if stated and package in PACKAGES:  # an editable install's metadata outlives a checkout
        owners = [d for d in owners if _public(d.version) == _public(stated)]
    if owners:
        return owners[0].version if len(owners) == 1 else max(owners, key=_intact).version
    return stated or _of_checkout(module) or (UNKNOWN if listed or package in PACKAGES else None)


def versions() -> dict[str, str | None]:
    return {package: version(package) for package in PACKAGES}


def in_words() -> str:
    return ", ".join(f"{package} {found}" for package, found in versions().items() if found)


@functools.cache
def torch_commit() -> str | None:
    """The git commit that torch was built from."""
    module = _module("torch")
    return _stated(module, "git_version") if module else None


def _module(package: str) -> Path | None:
    """The package's folder, or its one file."""
    name = re.sub(r"[-.]", "_", package)
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # something stands in for it in sys.modules
        return None
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    origin = Path(spec.origin)
    return origin.parent if origin.stem == "__init__" else origin


def _stated(module: Path, name: str) -> str | None:
    """The text that the source assigns to `name`, where it is written out."""
    assignment = re.compile(rf"""^{name}\b[^=\n]*=\s*('[^'\\\n]+'|"[^"\\\n]+")\s*(#.*)?$""", re.M)
    for path in (module, *(module / f"{n}.py" for n in ("version", "_version", "__init__"))):
        if path.is_file() and (found := assignment.search(path.read_text("utf-8", "replace"))):
            return str(ast.literal_eval(found[1]))
    return None


def _of_checkout(module: Path) -> str | None:
    """torch and torchao keep the number of their next release beside the package."""
    path = module.parent / "version.txt"
    return f"{_public(path.read_text('utf-8', 'replace').strip())}+git" if path.is_file() else None


def _owns(distribution: Distribution, module: Path) -> bool:
    if Path(str(distribution.locate_file(module.name))).resolve() == module.resolve():
        return True
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin.get("dir_info", {}).get("editable"):
        return False
    return module.resolve().is_relative_to(Path(unquote(urlparse(origin["url"]).path)).resolve())


def _intact(distribution: Distribution) -> float:
    """The share of its modules that are still as large as it recorded them."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    sizes = {Path(str(distribution.locate_file(r[0]))): r[-1] for r in rows if r and r[-1]}
    same = [
        p.is_file() and str(p.stat().st_size) == n for p, n in sizes.items() if p.suffix == ".py"
    ]
    return sum(same) / len(same) if same else 0.0


def _public(text: str) -> str:
    return text.partition("+")[0]
