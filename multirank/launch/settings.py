"""What the user chose about launching."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from multirank.launch.job import Cluster

MAX_NPROC = 64
"""Ranks on one machine. Each costs a process with torch in it, so more is surely a mistake."""


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    launch: str = "auto"
    nproc: int = 2
    timeout: float = 600.0
    launch_timeout: float = 180.0
    share_gpus: bool = False
    preload: tuple[str, ...] = ()
    logs: Path | None = None
    cluster: Cluster | None = None
