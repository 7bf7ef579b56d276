"""Chooses where a call runs: CUDA with NCCL where there are enough GPUs, else CPU with gloo."""

from __future__ import annotations

from dataclasses import dataclass, field

import psutil

from multirank.launch import hardware
from multirank.launch.settings import Settings

_MEMORY_FOR_A_WORKER = 4 * 2**30


@dataclass(frozen=True)
class Placement:
    device: str
    backend: str
    gpus: int = 0
    """How many GPUs the call takes on each machine."""
    variables: dict[str, str] = field(default_factory=dict)


CPU = Placement("cpu", "gloo")


def one_gpu_each(settings: Settings, ranks_per_machine: int) -> Placement | None:
    """None if CUDA is allowed, but the GPUs are too few."""
    if settings.device == "cpu":
        return CPU
    # With a cluster, pytest may be on a login node that has no GPU of its own.
    elsewhere = settings.cluster is not None and settings.device == "cuda"
    if elsewhere or len(hardware.detect().gpus) >= ranks_per_machine:
        return Placement("cuda", "nccl", ranks_per_machine)
    return None


def ways_to_share(gpus: int) -> list[Placement]:
    """To be probed in this order. Only a recent NCCL takes two ranks on one GPU."""
    return [
        Placement("cuda", "nccl", gpus, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}),
        Placement("cuda", "gloo", gpus),
    ]


def usual(settings: Settings) -> tuple[str, str]:
    """The device of a call of the usual width, and a description that gives the reason."""
    nodes = settings.cluster.nodes if settings.cluster else 1
    if settings.device == "cpu":
        return "cpu", "cpu with gloo"
    found = hardware.detect()
    names = ", ".join(sorted({gpu.name for gpu in found.gpus}))
    listed = f"{len(found.gpus)} x {names}" if found.gpus else found.why_none
    if one_gpu_each(settings, max(1, settings.nproc // nodes)):
        return "cuda", f"cuda with nccl ({f'on {nodes} nodes' if settings.cluster else listed})"
    if found.gpus and settings.share_gpus:
        return "cuda", f"cuda, with ranks sharing GPUs ({listed})"
    if settings.device == "cuda":
        return "cuda", f"cuda with nccl ({listed}); wider calls are skipped"
    narrower = "; calls with few enough ranks use cuda" if found.gpus else ""
    return "cpu", f"cpu with gloo ({listed}{narrower})"


def usual_backend(settings: Settings) -> str:
    return "nccl" if usual(settings)[0] == "cuda" else "gloo"


def workers_that_fit(settings: Settings) -> int:
    """How many tests can run at once, for `-n auto`."""
    on_cuda = usual(settings)[0] == "cuda"
    places = len(hardware.detect().gpus) if on_cuda else hardware.cores()
    by_memory = psutil.virtual_memory().available // _MEMORY_FOR_A_WORKER
    return max(1, min(places // settings.nproc, by_memory))
