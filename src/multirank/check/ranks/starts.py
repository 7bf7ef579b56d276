"""Lets a script that starts its own ranks, or names its own port, run on the ranks of the check."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import time
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing

from multirank.launch.protocol import SET_BY_TORCHRUN, CallFolder
from multirank.oracle.mismatch import NotChecked

GiveUp = Callable[[NotChecked], NoReturn]


def as_under_torchrun(folder: CallFolder, give_up: GiveUp) -> None:
    ours = {name: value for name, value in os.environ.items() if SET_BY_TORCHRUN.fullmatch(name)}
    spawning = functools.partial(_spawn, folder, ours, give_up)
    for name in ("spawn", "start_processes"):
        setattr(torch.multiprocessing, name, spawning)
    joining = _at_our_address(dist.init_process_group, ours, os.getpid(), give_up)
    dist.init_process_group = dist.distributed_c10d.init_process_group = joining


def _spawn(
    folder: CallFolder,
    ours: dict[str, str],
    give_up: GiveUp,
    fn: Callable[..., object],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    *_: Any,
    **__: Any,
) -> Any:
    """Each rank has run the script up to here. All go on with what the first has chosen."""
    _require(nprocs, ours, give_up)
    path, rank = folder.path / "spawned", int(ours["RANK"])
    if rank == 0:
        chosen = b""
        with contextlib.suppress(Exception):  # such as a queue, which then each rank has for itself
            chosen = pickle.dumps(args)
        (draft := path.with_suffix(".draft")).write_bytes(chosen)
        draft.replace(path)
    while not path.exists():
        time.sleep(0.01)
    if rank and path.stat().st_size:
        args = pickle.loads(path.read_bytes())
    fn(rank, *args)
    if rank:  # what follows belongs to the one process that started them
        raise SystemExit
    return types.SimpleNamespace(join=lambda timeout=None: True)


def _at_our_address(
    real: Callable[..., Any], ours: dict[str, str], pid: int, give_up: GiveUp
) -> Callable[..., Any]:
    """A port that the script names may be that of a real job, which must not be joined."""
    signature = inspect.signature(real)

    @functools.wraps(real)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() != pid:
            raise NotChecked(
                "the script starts its ranks with Process. Use torch.multiprocessing.spawn, or "
                "write it for torchrun"
            )
        bound = signature.bind(*args, **kwargs)
        if (asked := bound.arguments.get("world_size", -1)) not in (-1, None):
            _require(asked, ours, give_up)
        if bound.arguments.get("store") is None:
            bound.arguments["init_method"] = "env://"
            os.environ.update({name: ours[name] for name in ("MASTER_ADDR", "MASTER_PORT")})
            _require(int(os.environ["WORLD_SIZE"]), ours, give_up)
        return real(*bound.args, **bound.kwargs)

    return init_process_group


def _require(ranks: int, ours: dict[str, str], give_up: GiveUp) -> None:
    if ranks != int(ours["WORLD_SIZE"]):
        give_up(NotChecked(f"the script asks for {ranks} ranks. Check it with --nproc {ranks}"))
