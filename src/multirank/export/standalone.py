"""The little that an exported test needs of pytest and multirank, so that it runs without them.

Every rank runs the whole test, and `torchrun(fn)` calls `fn` on this one.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

if sys.flags.optimize:
    sys.exit("PYTHONOPTIMIZE would remove this test's checks: unset it")


class RankError(Exception):
    """What `torchrun(fn)` raises if `fn` does, for a test that expects a failure."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.multirank_failure = types.SimpleNamespace(errors=[str(self)])


def _print_the_original(
    kind: type[BaseException], error: BaseException, trace: types.TracebackType | None
) -> None:
    shown = error.__cause__ if isinstance(error, RankError) and error.__cause__ else error
    sys.__excepthook__(type(shown), shown, shown.__traceback__)


sys.excepthook = _print_the_original


class _Inert:
    """Markers and parameters mean nothing here: the script passes its case's arguments itself."""

    def __getattr__(self, name: str) -> _Inert:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decorated = len(args) == 1 and not kwargs and callable(args[0])
        return args[0] if decorated else self


mark = param = Bug = expect = _Inert()


def skip(reason: str) -> NoReturn:
    sys.exit(f"cannot run here: {reason}")


def fail(reason: str) -> NoReturn:
    raise AssertionError(reason)


@contextlib.contextmanager
def raises(kind: type[Exception], match: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        if not re.search(match, str(error)):
            raise
    else:
        fail(f"did not raise {match or kind}")


def device() -> torch.device:
    """CUDA where each rank has a GPU, unless DEVICE=cpu is set."""
    enough = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if os.environ.get("DEVICE", "cuda" if enough else "cpu") == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


class Torchrun:
    def __init__(self, ranks: int, nproc: int, simulated: tuple[int, int] | None = None) -> None:
        """`nproc` is what the test saw as `torchrun.nproc`; `simulated` a rank and a job's size."""
        self.nproc = nproc
        if int(os.environ.get("WORLD_SIZE", 0)) != ranks:
            sys.exit(f"run it with: torchrun --standalone --nproc-per-node {ranks} {sys.argv[0]}")
        if device().type == "cuda":
            torch.cuda.set_device(device())
        if simulated is None:
            dist.init_process_group("cpu:gloo,cuda:nccl" if device().type == "cuda" else "gloo")
            return
        from torch.testing._internal.distributed.fake_pg import FakeStore

        rank, world_size = simulated
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)

    def __call__(self, fn: Callable[..., Any], /, *args: Any, nproc: int = 2, **kwargs: Any) -> Any:
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, _call(fn, *args, **kwargs))
        return everyones

    def simulate(
        self, fn: Callable[..., Any], /, *args: Any, world_size: int, rank: int = 0, **kwargs: Any
    ) -> Any:
        return _call(fn, *args, **kwargs)

    def shared_folder(self) -> Path:
        names = [tempfile.mkdtemp() if dist.get_rank() == 0 or _is_simulated() else ""]
        if not _is_simulated():
            dist.broadcast_object_list(names)
        return Path(names[0])

    def finish(self) -> NoReturn:
        if not _is_simulated():
            dist.barrier()
        print("passed", flush=True)
        os._exit(0)  # tearing a process group down can hang or crash on some releases


def _is_simulated() -> bool:
    return bool(dist.get_backend() == "fake")


def _call(
    fn: Callable[..., Any], /, *args: Any, timeout: float | None = None, **kwargs: Any
) -> Any:
    faulthandler.enable()
    if timeout is not None:  # a hang ends with each rank's stack
        faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        return fn(*args, **kwargs)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a CheckpointException is no Exception
        raise RankError(error) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
