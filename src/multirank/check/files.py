"""The scratch folder that takes a script's writes, and the caches that stay shared."""

from __future__ import annotations

import contextlib
import filecmp
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from multirank.base import machine
from multirank.launch.protocol import Scratch


def new_scratch(under: Path | None) -> Scratch:
    path = os.path.realpath(tempfile.mkdtemp(prefix="multirank-check-", dir=under))
    return Scratch(path, list(_caches()))


def _caches() -> Iterator[str]:
    """Not all of ~/.cache: some scripts keep their checkpoints there."""

    def chosen(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default).expanduser()

    home = chosen("XDG_CACHE_HOME", Path("~/.cache"))
    hub = chosen("HF_HOME", home / "huggingface")
    folders = [
        machine.cache(),
        chosen("TORCH_HOME", home / "torch") / "hub",
        chosen("TORCH_EXTENSIONS_DIR", home / "torch_extensions"),
        chosen("TRITON_CACHE_DIR", Path("~/.triton/cache")),
        chosen("TORCHINDUCTOR_CACHE_DIR", machine.cache()),
    ]
    if importlib.util.find_spec("huggingface_hub"):
        folders += [chosen(f"HF_{n.upper()}_CACHE", hub / n) for n in ("hub", "datasets", "xet")]
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        with contextlib.suppress(OSError):  # a read-only home
            if not Path.cwd().is_relative_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                yield str(folder)


def is_confined(scratch: Scratch) -> bool:
    return any(any(Path(scratch.path).glob(f"{node}{Scratch.CONFINED}")) for node in ("", "*/"))


def copy(source: Scratch, target: Scratch) -> None:
    """`cp` keeps the marks with which an overlay records what was deleted."""
    for home in _homes(source):
        there = Path(target.path, home.relative_to(source.path))
        there.mkdir(exist_ok=True)
        parts = [path for path in (home / Scratch.FILES, home / Scratch.CONFINED) if path.exists()]
        subprocess.run(["cp", "-a", *parts, there], check=True)


def _homes(scratch: Scratch) -> list[Path]:
    """Its own folder, or one for each node."""
    top = Path(scratch.path)
    return [top] if (top / Scratch.FILES).exists() else list(top.iterdir())


def keep_what_is_new(scratch: Scratch) -> str:
    """Returns where the script's files are; nothing if it wrote none, and the folder is gone."""
    kept = []
    for home in _homes(scratch):
        remove(home / Scratch.WORK)
        (home / Scratch.CONFINED).unlink(missing_ok=True)
        root = home / Scratch.FILES
        for folder, folders, names in os.walk(root, topdown=False):
            for path in (Path(folder, name) for name in (*names, *folders)):
                with contextlib.suppress(OSError):  # a folder that is not empty
                    if path.is_dir() and not path.is_symlink():
                        path.rmdir()
                    elif _is_new(path, "/" / path.relative_to(root)):
                        kept.append(path.parent)
                    else:
                        path.unlink()
    if not kept:
        remove(Path(scratch.path))
    return os.path.commonpath(kept) if kept else ""


def _is_new(path: Path, original: Path) -> bool:
    if path.is_symlink():
        return not os.path.lexists(original)
    if not path.is_file() or path.parent.name == "__pycache__":
        return False
    if not original.exists():
        return True
    return bool(path.stat().st_size) and not filecmp.cmp(path, original)


def remove(folder: Path) -> None:
    for above, names, _ in os.walk(folder):
        for path in (Path(above, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)  # the kernel makes its own with mode 0
    shutil.rmtree(folder, ignore_errors=True)
