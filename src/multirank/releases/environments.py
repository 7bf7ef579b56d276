"""Environments of other releases, made with uv and kept within a disk budget."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from multirank import suite
from multirank.base import machine
from multirank.releases import uv

GB = 10**9
LARGEST = 7 * GB
"""Room to leave for a new environment: torch with its CUDA libraries."""

_HARNESS_NEEDS = (
    *("cloudpickle>=3", "filelock>=3.12", "msgspec>=0.18", "packaging>=23", "platformdirs>=3"),
    *("psutil>=5.9", "pytest>=8.2"),
)
_FINISHED = "multirank-finished"


@dataclass(frozen=True)
class Environment:
    path: Path

    def pytest(self, arguments: Sequence[str], log: Path, *, here: bool) -> subprocess.Popen[bytes]:
        """Starts pytest on the suite or, with `here`, on the project in the current folder."""
        command = suite.command_here if here else suite.command
        # Without bytecode, every import of every run is several times slower.
        dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONHOME", "VIRTUAL_ENV", "GITHUB_STEP_SUMMARY")
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        variables["PYTHONPATH"] = str(self.path / "harness")
        with log.open("wb") as output:
            return subprocess.Popen(
                command(str(self.path / "bin" / "python"), arguments),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )


class Store:
    def __init__(self, budget_gb: float) -> None:
        self._budget = budget_gb * GB
        self._root = machine.cache() / "environments"

    @contextlib.contextmanager
    def environment(
        self, requirements: Sequence[str], python: str | None = None, index: Sequence[str] = ()
    ) -> Iterator[Environment]:
        """Raises UvFailed if they won't install. `index` holds options of `uv pip install`."""
        python = python or os.path.realpath(sys.executable)
        wanted = sorted(requirements), python, index, _HARNESS_NEEDS
        key = hashlib.sha256(repr(wanted).encode()).hexdigest()[:16]
        path = self._root / key
        self._root.mkdir(parents=True, exist_ok=True)
        with _held(path.with_suffix(".lock")):
            if not (path / _FINISHED).exists():
                shutil.rmtree(path, ignore_errors=True)
                self._make_room()
                self._install(path, python, [*index, *requirements])
            (path / _FINISHED).write_text("\n".join(requirements))  # its time says when last used
            # The harness alone: its own site-packages would bring the torch that is there.
            link = path / "harness" / "multirank"
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(suite.PACKAGE)
            yield Environment(path)

    def _install(self, path: Path, python: str, arguments: list[str]) -> None:
        try:
            uv.run("venv", "--no-project", "--python", python, str(path))
            uv.run("pip", "install", "--python", str(path), *arguments, *_HARNESS_NEEDS)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise

    def _make_room(self) -> None:
        """Removes what was used longest ago. uv's cache shares its files, so it goes first."""
        cache = uv.own_cache()
        if self._has_room():
            return
        if cache is not None:
            uv.run("cache", "clean")
        for path in sorted(filter(Path.is_dir, self._root.iterdir()), key=_last_used):
            if self._has_room():
                return
            unless_in_use = filelock.FileLock(path.with_suffix(".lock"), timeout=0)
            with contextlib.suppress(filelock.Timeout), unless_in_use:
                shutil.rmtree(path)

    def _has_room(self) -> bool:
        used = _size([self._root, *filter(None, [uv.own_cache()])])
        return used + LARGEST <= self._budget and shutil.disk_usage(self._root).free >= LARGEST


@contextlib.contextmanager
def _held(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        holding = lock.acquire(timeout=0)
    except filelock.Timeout:
        said = f"  waiting for another multirank, which is using this environment ({path})"
        print(said, file=sys.stderr, flush=True)
        holding = lock.acquire()
    with holding:
        yield


def _last_used(path: Path) -> float:
    return (path / _FINISHED).stat().st_mtime if (path / _FINISHED).exists() else 0


def _size(roots: Sequence[Path]) -> int:
    """A file with several hard links counts once."""
    sizes = {}
    for root in roots:
        for folder, _, names in os.walk(root):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(folder, name))
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
