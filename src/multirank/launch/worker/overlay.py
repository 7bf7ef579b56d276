"""A view of the whole file system in which every write goes to a scratch folder. Linux only.

The kernel does it, with overlay mounts in a namespace that only the ranks and their children see.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_LOCKED_FLAGS = 0xE  # nosuid, nodev and noexec, which a remount must repeat
_OF_THE_KERNEL = ("/proc", "/sys", "/dev")
_LARGEST_COPY = 2**26


def create(root: Path, work: Path, shared: Sequence[str], here: Path) -> None:
    """Builds the view at `root`, which is also where new files land, each at its whole path.

    Raises OSError where this machine does not allow it.
    """
    view = _View(root, work, here, _unshare())
    (probe := Path(tempfile.mkdtemp(dir=work))).joinpath("upper").mkdir()
    view.overlay(Path(tempfile.mkdtemp(dir=work)), probe / "upper", probe / "upper", work)
    view.add(Path("/"))
    _mount("tmpfs", probe, "tmpfs")  # shared memory must stay in memory
    with contextlib.suppress(FileNotFoundError):
        (probe / "upper").mkdir()
        view.overlay(Path("/dev/shm"), probe / "upper", root / "dev/shm", probe)
    for folder in shared:
        _mount(folder, root / folder[1:], flags=_BIND | _RECURSIVE)
    _mount("tmpfs", root / root.parent.relative_to("/"), "tmpfs")  # the view has no view of itself


def join(pid: int) -> None:
    """Enters the namespaces of the rank that has built the view."""
    for kind in ("user", "mnt"):
        if not os.path.samefile(theirs := f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
            with open(theirs) as file:
                _call("setns", file.fileno(), 0)


def enter(root: Path) -> None:
    os.chroot(root)
    for name in ("rename", "replace"):
        setattr(os, name, _moving_folders(getattr(os, name)))


def _moving_folders(rename: Callable[..., None]) -> Callable[..., None]:
    """An overlay cannot rename a folder that was there before."""

    @functools.wraps(rename)
    def moved(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options or not os.path.isdir(src):
                raise
            if os.path.isdir(dst):
                os.rmdir(dst)
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)

    return moved


class _View:
    def __init__(self, root: Path, work: Path, here: Path, is_unprivileged: bool) -> None:
        self._root, self._work, self._here = root, work, here
        self._options = ",volatile" + ",userxattr" * is_unprivileged
        mounts = [Path(each.mountpoint) for each in psutil.disk_partitions(all=True)]
        self._above_mounts = {parent for mount in mounts for parent in mount.parents} | {Path("/")}
        # An unprivileged overlay cannot copy a folder of another owner, to write below it.
        (root / here.relative_to("/")).mkdir(parents=True, exist_ok=True)

    def add(self, path: Path) -> None:
        target = self._root / path.relative_to("/")
        if path.is_symlink():
            if not os.path.lexists(target):
                target.symlink_to(os.readlink(path))
        elif not path.is_dir():
            self._add_file(path, target)
        elif str(path) in _OF_THE_KERNEL:
            target.mkdir(exist_ok=True)
            _mount(path, target, flags=_BIND | _RECURSIVE)
        elif path in self._above_mounts:  # an overlay would hide what is mounted below it
            target.mkdir(exist_ok=True)
            for child in path.iterdir():
                with contextlib.suppress(OSError):  # what this user cannot reach stays out of view
                    self.add(child)
        else:
            target.mkdir(exist_ok=True)
            try:
                self.overlay(path, target, target, self._work)
            except OSError:
                _bind_read_only(path, target)

    def _add_file(self, path: Path, target: Path) -> None:
        if target.exists() and target.stat().st_size:
            return  # an earlier run with this scratch folder has its own
        is_small = path.is_file() and path.stat().st_size < _LARGEST_COPY
        if is_small and path.is_relative_to(self._here):
            shutil.copy2(path, target)
            return
        target.touch()
        _bind_read_only(path, target)

    def overlay(self, lower: Path, upper: Path, target: Path, work: Path) -> None:
        with contextlib.ExitStack() as stack:
            # By descriptor, as a comma or a colon in a name would end the option.
            folders = {"lower": lower, "upper": upper, "work": Path(tempfile.mkdtemp(dir=work))}
            opened = {name: os.open(folder, os.O_PATH) for name, folder in folders.items()}
            for descriptor in opened.values():
                stack.callback(os.close, descriptor)
            layers = ",".join(f"{name}dir=/proc/self/fd/{fd}" for name, fd in opened.items())
            _mount("overlay", target, "overlay", options=layers + self._options)


def _unshare() -> bool:
    """Returns whether that took a user namespace."""
    user, group, is_unprivileged = os.getuid(), os.getgid(), False
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_USERS | _NEW_MOUNTS)
        is_unprivileged = True
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)  # or the machine would see our mounts
    return is_unprivileged


def _bind_read_only(path: Path, target: Path) -> None:
    locked = os.statvfs(path).f_flag & _LOCKED_FLAGS
    _mount(path, target, flags=_BIND)
    try:
        _mount("none", target, flags=_REMOUNT | _BIND | _READ_ONLY | locked)
    except OSError:
        _call("umount", os.fsencode(target))
        raise


def _mount(
    source: str | Path, target: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    words = [os.fsencode(word) for word in (source, target, kind)]
    _call("mount", *words, ctypes.c_ulong(flags), options.encode())


def _call(name: str, *args: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")
