"""The machine's pool of GPUs, shared by every pytest process of this user."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from multirank.errors import LaunchError
from multirank.launch import locks

_PAUSE = 0.02


def default_folder() -> Path:
    # Not under TMPDIR, which differs between the jobs that share a machine's GPUs.
    return Path(os.environ.get("MULTIRANK_GPU_POOL") or f"/tmp/multirank-gpus-{os.getuid()}")


@contextlib.contextmanager
def lease(gpus: Sequence[str], count: int, folder: Path) -> Iterator[list[str]]:
    """Waits for `count` of `gpus`, and holds them.

    Waiters queue, and only the first in line gathers GPUs. So no two can each hold half of what
    the other needs, and narrow tests cannot keep overtaking a wide one.
    """
    if count > len(gpus):
        raise LaunchError(f"{count} GPUs are needed, and {len(gpus)} are visible")
    _make_private(folder)
    held: dict[str, BinaryIO] = {}
    try:
        with _first_in_line(folder, {_key(gpu) for gpu in gpus}):
            while True:
                for gpu in gpus:
                    if len(held) < count and gpu not in held:
                        lock = locks.take(folder / f"gpu-{_key(gpu)}")
                        held |= {gpu: lock} if lock else {}
                if len(held) == count:
                    break
                time.sleep(_PAUSE)
        yield [gpu for gpu in gpus if gpu in held]
    finally:
        for lock in held.values():
            lock.close()


def _key(gpu: str) -> str:
    return hashlib.sha256(gpu.encode()).hexdigest()[:16]


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise LaunchError(f"{folder} is not your own folder: set MULTIRANK_GPU_POOL to one that is")


@contextlib.contextmanager
def _first_in_line(folder: Path, wanted: set[str]) -> Iterator[None]:
    """Waits for those who came earlier and want any of the same GPUs."""
    draft = folder / f"draft-{os.urandom(8).hex()}"
    draft.write_text(" ".join(wanted))
    with locks.take(draft) or contextlib.nullcontext():
        # Locked before it has a ticket's name, so that nobody takes it for a dead waiter's.
        ticket = draft.rename(folder / f"ticket-{time.monotonic_ns():020}-{draft.name}")
        try:
            earlier = [other for other in folder.glob("ticket-*") if other.name < ticket.name]
            while earlier := [other for other in earlier if _competes(other, wanted)]:
                time.sleep(_PAUSE)
            yield
        finally:
            ticket.unlink(missing_ok=True)


def _competes(ticket: Path, wanted: set[str]) -> bool:
    try:
        theirs = set(ticket.read_text().split())
    except FileNotFoundError:
        return False
    if (lock := locks.take(ticket)) is None:
        return bool(theirs & wanted)
    with lock:  # its owner has died
        ticket.unlink(missing_ok=True)
    return False
