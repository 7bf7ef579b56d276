"""Chooses where a call runs: a GPU for each rank, else the GPUs that there are, else the CPU."""

from __future__ import annotations

from dataclasses import dataclass, field

import psutil

from multirank.base import machine
from multirank.launch.gpus import hardware
from multirank.launch.options import Options

EXACT = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}
"""NGC's containers turn TF32 on through the second. cuBLAS is deterministic only with the third."""
_MEMORY_FOR_A_WORKER = 4 * 2**30


@dataclass(frozen=True)
class Placement:
    device: str
    backend: str
    gpus: int = 0
    """How many GPUs the call takes on each machine."""
    shared: bool = False
    variables: dict[str, str] = field(default_factory=dict)


_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
CPU = Placement("cpu", "gloo", variables=_NO_GPU)
FAKE = Placement("fake", "staged", 1, True, _NO_GPU)
"""The fake accelerator, which all ranks share as they would one GPU."""
_WITHOUT_CUDA = {"cpu": "cpu with gloo", "fake": "a fake accelerator, which is no GPU, with staged"}


def wants_gpus(options: Options) -> bool:
    """With a cluster, pytest may be on a login node that has no GPU of its own."""
    return options.device == "cuda" or (options.device == "auto" and bool(hardware.detect().gpus))


def one_gpu_each(options: Options, nproc: int, gpus: int) -> Placement | None:
    """None if CUDA is wanted, but the `gpus` that each machine has are too few."""
    if not wants_gpus(options):
        return FAKE if options.device == FAKE.device else CPU
    on_each_machine = -(-nproc // options.nodes)
    return Placement("cuda", "nccl", on_each_machine) if gpus >= on_each_machine else None


def ways_to_share(options: Options, gpus: int) -> list[Placement]:
    """To be probed in this order. NCCL takes two ranks on one GPU from 2.32, if it is asked to."""
    asking = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    nccl = [Placement("cuda", "nccl", gpus, True, asking)] * options.share_gpus
    return [*nccl, Placement("cuda", "staged", gpus, True)] if gpus else []


def usual(options: Options) -> Placement:
    """Where a call of the usual width runs, unless a probe fails or finds a node short of GPUs."""
    gpus = options.nproc if options.cluster else len(hardware.detect().gpus)
    alone = one_gpu_each(options, options.nproc, gpus)
    return alone or next(iter(ways_to_share(options, gpus)), CPU)


def describe(options: Options) -> str:
    """The usual placement, and the reason for it."""
    if options.device in _WITHOUT_CUDA:
        return _WITHOUT_CUDA[options.device]
    where, found = usual(options), hardware.detect()
    names = ", ".join(sorted({gpu.name for gpu in found.gpus}))
    why = f"{len(found.gpus)} x {names}" if found.gpus else found.why_none
    if options.cluster and where.device == "cuda":
        why = f"on {options.nodes} nodes"
    if where.shared:
        return f"cuda, with ranks sharing GPUs once a probe has trained a step that way ({why})"
    return f"{where.device} with {where.backend} ({why})"


def workers_that_fit(options: Options) -> int:
    """How many tests can run at once, for `-n auto`."""
    on_cuda = usual(options).device == "cuda"
    places = len(hardware.detect().gpus) if on_cuda else machine.cores()
    by_memory = psutil.virtual_memory().available // _MEMORY_FOR_A_WORKER
    return max(1, min(places // options.nproc, by_memory))
