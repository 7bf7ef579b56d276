"""Keeps a rank, and all that it starts, from changing any file that was there.

With an overlay, it may write anywhere. Without one, it works in a copy of its folder, and the
kernel refuses every other write.
"""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import filelock
import msgspec

from multirank.launch.protocol import CallFolder, CallSpec, Scratch
from multirank.launch.worker import landlock, overlay
from multirank.oracle.mismatch import NotChecked

_MOST_COPIES = 20_000
_MOST_BYTES = 2**29
_COPIED = "copied"


def enter(scratch: Scratch, spec: CallSpec, call: CallFolder) -> CallSpec:
    """Call it straight after the fork, with one thread. Returns the call as it must then be run."""
    home, here = Path(scratch.path), Path(spec.cwd)
    home = home / socket.gethostname() if spec.on_nodes else home
    root, work = home / Scratch.FILES, home / Scratch.WORK
    shared = [*scratch.shared, os.path.realpath(call.path.parent)]
    work.mkdir(parents=True, exist_ok=True)
    builder = call.path / f"builder-{socket.gethostname()}"
    with filelock.FileLock(f"{builder}.lock"):
        if not builder.exists():
            builder.write_text(_build(root, work, shared, here))
        elif builder.read_text() != _COPIED:
            overlay.join(int(builder.read_text()))
    if builder.read_text() != _COPIED:
        overlay.enter(root)
        return spec
    (home / Scratch.CONFINED).touch()
    landlock.allow_only([str(home), "/dev", "/proc", *shared])
    return _moved(spec, root / here.relative_to("/"), work)


def _build(root: Path, work: Path, shared: list[str], here: Path) -> str:
    reasons = []
    if sys.platform == "linux":
        try:
            overlay.create(root, work, shared, here)
            return str(os.getpid())
        except OSError as error:
            reasons.append(error.strerror or str(error))
        try:
            landlock.require()
            if not os.path.ismount(root / "proc"):  # or the overlay is half built
                _copy(here, root / here.relative_to("/"), root.parent)
                return _COPIED
        except OSError as error:
            reasons.append(error.strerror or str(error))
    raise NotChecked(
        "the script was not started, as this machine cannot keep it from changing your files "
        f"({'; '.join(reasons) or 'that needs Linux'}). Allow user namespaces, or point the "
        "script at a folder that it may overwrite and add --write-in-place"
    )


def _copy(here: Path, copy: Path, scratch: Path) -> None:
    """The nearest and smallest files. The rest become links, which can be read and not written."""
    waiting, files, room = collections.deque([(here, copy)]), _MOST_COPIES, _MOST_BYTES
    if (done := scratch / Scratch.CONFINED).exists():
        return
    copy.mkdir(parents=True, exist_ok=True)
    while waiting:
        source, target = waiting.popleft()
        try:
            entries = sorted(source.iterdir(), key=lambda path: path.lstat().st_size)
        except OSError:
            continue
        if (files := files - len(entries)) < 0 and target != copy:
            target.symlink_to(source)
            continue
        target.mkdir(exist_ok=True)
        for path in (path for path in entries if path != scratch):
            is_plain = not path.is_symlink() and not _is_tooling(path)
            with contextlib.suppress(PermissionError):
                if is_plain and path.is_dir():
                    waiting.append((path, target / path.name))
                elif is_plain and path.is_file() and path.stat().st_size <= room:
                    room -= path.stat().st_size
                    shutil.copy2(path, target / path.name)
                else:
                    (target / path.name).symlink_to(path)
    done.touch()


def _is_tooling(path: Path) -> bool:
    return path.name == ".git" or os.path.exists(path / "pyvenv.cfg")


def _moved(spec: CallSpec, copy: Path, work: Path) -> CallSpec:
    def inside(word: str) -> str:
        """Also in an argument such as `--out=/this/folder/runs`."""
        name, equals, value = word.rpartition("=")
        if Path(value).is_relative_to(spec.cwd):
            value = str(copy / Path(value).relative_to(spec.cwd))
        return name + equals + value

    task, tempfile.tempdir = spec.task, None
    if script := task.script:
        argv = [*map(inside, script.argv)]
        script = msgspec.structs.replace(script, path=inside(script.path), argv=argv)
    return msgspec.structs.replace(
        spec,
        cwd=str(copy),
        variables=spec.variables | {"TMPDIR": str(work), "PWD": str(copy)},
        task=msgspec.structs.replace(task, script=script),
    )
