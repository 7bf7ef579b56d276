"""The compile cache that ranks use: built kernels are shared, and traced graphs never are.

A hit in Inductor's or AOTAutograd's graph cache skips the very code in which many bugs live.
Switching those caches off would skip other code, which users run. So they stay on, and every call
finds them empty. Kernels are filed under a hash of their source, and are safe to keep.

Inductor's graph cache is kept on request. Its key is the graph that dynamo and AOTAutograd have
just made, so a hit skips only the lowering of a graph that was lowered without an error before.
"""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from multirank.base import installed, machine

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# Besides these, kernels lie in folders named for two characters of their hash. Anything else,
# such as a cache that a later torch brings, is removed.
_KEPT = {"locks", "triton", "precompiled_headers"}


def is_chosen_by_user(variables: Mapping[str, str]) -> bool:
    """Importing Inductor sets the variable to its default, which is nobody's choice."""
    with contextlib.suppress(KeyError, OSError):
        default = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        return Path(variables[VARIABLE]) != default
    return False


class KernelCache:
    """A folder that is this process's alone until it closes it, and that a later run can reuse."""

    def __init__(self, keeps_lowered: bool = False) -> None:
        self._kept = _KEPT | {"fxgraph"} if keeps_lowered else _KEPT
        build = f"{sys.prefix} {installed.version('torch')} {installed.torch_commit()}"
        root = machine.cache() / "kernels" / hashlib.sha256(build.encode()).hexdigest()[:16]
        self._temporary = None
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._claim(root)
        except OSError:  # a read-only home
            self._temporary = tempfile.TemporaryDirectory(prefix="multirank-kernels-")
            self._claim(Path(self._temporary.name))

    def _claim(self, root: Path) -> None:
        for slot in itertools.count():
            with contextlib.suppress(Timeout):
                self._lock = FileLock(root / f"{slot}.lock", timeout=0, thread_local=False)
                self._lock.acquire()
                self._in_use = root / f"{slot}.in-use"
                self.path = root / str(slot)
                self.path.mkdir(exist_ok=True)
                return

    def begin_call(self) -> None:
        if self._in_use.exists():
            self._drop_unfinished_builds()
        self.path.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(self.path):
            if len(name) != 2 and name not in self._kept:
                if (self.path / name).is_dir():
                    shutil.rmtree(self.path / name, ignore_errors=True)
                else:
                    (self.path / name).unlink()
        self._in_use.touch()

    def end_call(self, *, tidy: bool) -> None:
        if tidy:
            self._in_use.unlink(missing_ok=True)

    def _drop_unfinished_builds(self) -> None:
        """A compiler that was killed leaves half a library, which torch would go on to load."""
        since = self._in_use.stat().st_mtime
        for folder, _, names in os.walk(self.path):
            for path in (Path(folder, name) for name in names):
                if path.lstat().st_mtime >= since:
                    path.unlink()

    def close(self) -> None:
        self._lock.release()
        if self._temporary is not None:
            self._temporary.cleanup()
