"""Makes a fork of a parent look like a new process that the caller has started."""

from __future__ import annotations

import atexit
import io
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from multirank.launch.protocol import SET_BY_TORCHRUN, STREAMS, CallFolder, CallSpec


def print_to(folder: CallFolder, index: int) -> None:
    for descriptor, stream in enumerate(STREAMS, start=1):
        file = open_for_append(folder.of(index, stream))
        os.dup2(file, descriptor)
        os.close(file)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # the rank may be killed at any moment


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def enter(spec: CallSpec, set_by_imports: Mapping[str, str]) -> None:
    _forget_parent()
    if spec.on_nodes:
        wanted = spec.variables | dict(os.environ)  # the cluster's launcher knows this node best
    else:
        torchruns = {
            name: value
            for name, value in os.environ.items()
            if SET_BY_TORCHRUN.fullmatch(name) or name.endswith("NCCL_ASYNC_ERROR_HANDLING")
        }
        # The port that the parents' torchrun chose is long stale.
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(spec.port)}
        wanted = dict(set_by_imports) | torchruns | address | spec.variables
    wanted |= (spec.task.script.variables if spec.task.script else {}) | _sizes(spec)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())
    os.chdir(spec.cwd)
    sys.path[:] = spec.sys_path


def _sizes(spec: CallSpec) -> dict[str, str]:
    """The parents may be more than the ranks. They are numbered node by node."""
    each = int(os.environ["LOCAL_WORLD_SIZE"]) if spec.on_nodes else spec.nproc
    node = int(os.environ["GROUP_RANK"])
    sizes = {
        "WORLD_SIZE": spec.nproc,
        "ROLE_WORLD_SIZE": spec.nproc,
        "LOCAL_WORLD_SIZE": min(each, spec.nproc - node * each),
        "GROUP_WORLD_SIZE": -(-spec.nproc // each),
    }
    if simulated := spec.task.simulated:
        sizes |= {"RANK": simulated.rank, "WORLD_SIZE": simulated.world_size}
    return {name: str(size) for name, size in sizes.items()}


def _forget_parent() -> None:
    """Drops what a fork inherits and a new process would not have."""
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False
    for info in finalize._registry.values():
        info.atexit = False
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        # Old releases cache the count, and the parent could see more GPUs than this rank leased.
        getattr(torch.cuda.device_count, "cache_clear", lambda: None)()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
