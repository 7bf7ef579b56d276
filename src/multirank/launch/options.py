"""What the user chose about launching."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

MAX_NPROC = 64
"""Ranks on one machine. Each costs a process with torch in it, so more is surely a mistake."""


@dataclass(frozen=True)
class Cluster:
    prefix: tuple[str, ...]
    """A command, such as `srun -N2 --ntasks-per-node=1`, that runs the rest once on each node."""
    nodes: int
    shared: Path


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    launch: str = "auto"
    nproc: int = 2
    timeout: float = 600.0
    launch_timeout: float = 180.0
    share_gpus: bool = False
    """Whether ranks that share a GPU try NCCL before the staged backend."""
    preload: tuple[str, ...] = ()
    logs: Path | None = None
    cluster: Cluster | None = None
    exact: bool = False
    """Whether every call on a GPU goes without TF32, and takes deterministic kernels."""
    quick_compiles: bool = False
    """Whether Inductor's work is shared between calls. Dynamo and AOTAutograd run in each."""

    @property
    def nodes(self) -> int:
        return self.cluster.nodes if self.cluster else 1
