"""Functions that the launcher runs on ranks, to learn what works on this machine."""

from __future__ import annotations

from collections.abc import Callable

from multirank.launch import payload
from multirank.launch.call import Request
from multirank.launch.current import device

_TIMEOUT = 60.0


def request(probe: Callable[[], object], nproc: int) -> Request:
    return Request(nproc, _TIMEOUT, payload.dump_call(probe, (), {}), {"modules": {}})


def abilities() -> dict[str, str]:
    import torch
    import torch.distributed as dist

    total = torch.ones(1, device=device())
    dist.all_reduce(total)
    if total.item() != dist.get_world_size():
        raise RuntimeError(f"an all-reduce of ones gave {total.item()}")
    backends = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    real = device().type == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    return {
        "backends": ", ".join(name for name, built in backends.items() if built) + " in this torch",
        "float8": "real kernels" if real else "emulated: real kernels need a GPU of SM89 or newer",
    }


def collectives() -> None:
    """Raises unless the collectives that data parallelism needs give the right numbers."""
    import torch
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    mine = torch.full((1,), rank + 1.0, device=device())
    summed, first = mine.clone(), mine.clone()
    gathered, scattered = mine.new_empty(size), mine.new_empty(1)
    dist.all_reduce(summed)
    dist.broadcast(first, 0)
    dist.all_gather_into_tensor(gathered, mine)
    dist.reduce_scatter_tensor(scattered, gathered)
    found = [summed.item(), first.item(), gathered.tolist(), scattered.item()]
    expected = [size * (size + 1) / 2, 1, list(range(1, size + 1)), size * (rank + 1)]
    if found != expected:
        raise RuntimeError(f"collectives gave {found}, not {expected}")
