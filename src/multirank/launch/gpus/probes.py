"""Functions that the launcher runs on ranks, to learn what works on this machine."""

from __future__ import annotations

import copy

from multirank.base.current import device
from multirank.launch.gpus import hardware


def gpus() -> int:
    return len(hardware.detect().gpus)


def abilities() -> dict[str, str]:
    import torch.distributed as dist

    from multirank.standins import float8

    collectives()
    backends = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    lacking = "emulated: this torch has no float8 matmul for this device"
    return {
        "backends": ", ".join(name for name, built in backends.items() if built) + " in this torch",
        "float8": f"torch's own matmul on {device().type}" if float8.has_kernel() else lacking,
    }


def collectives() -> None:
    """Raises unless the collectives that data parallelism needs give the right numbers."""
    import torch
    import torch.distributed as dist

    from multirank.standins import gloo

    rank, size = dist.get_rank(), dist.get_world_size()
    mine = torch.full((1,), rank + 1.0, device=device())
    summed, first = mine.clone(), mine.clone()
    gathered, scattered = mine.new_empty(size), mine.new_empty(1)
    dist.all_reduce(summed)
    dist.broadcast(first, 0)
    gloo.for_data_parallel()
    dist.all_gather_into_tensor(gathered, mine)
    dist.reduce_scatter_tensor(scattered, gathered)
    found = [summed.item(), first.item(), gathered.tolist(), scattered.item()]
    expected = [size * (size + 1) / 2, 1, list(range(1, size + 1)), size * (rank + 1)]
    if found != expected:
        raise RuntimeError(f"collectives gave {found}, not {expected}")


def training() -> None:
    """Raises unless DDP and FSDP take the step that one process would, on groups of their own."""
    import torch
    import torch.distributed as dist
    from torch.distributed import fsdp

    def trained(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(inputs).square().mean().backward()
        optimizer.step()
        return model(everyones).detach()

    collectives()
    torch.manual_seed(0)
    whole = torch.nn.Linear(8, 8).to(device())
    everyones = torch.randn(dist.get_world_size(), 4, 8).to(device())
    group = dist.new_group()
    wrapped = {
        "DDP": torch.nn.parallel.DistributedDataParallel(copy.deepcopy(whole), process_group=group),
        "FSDP1": fsdp.FullyShardedDataParallel(copy.deepcopy(whole), group, device_id=device()),
    }
    if hasattr(fsdp, "fully_shard"):
        mesh = dist.device_mesh.init_device_mesh(device().type, (dist.get_world_size(),))
        fsdp.fully_shard(wrapped.setdefault("FSDP2", copy.deepcopy(whole)), mesh=mesh)
    expected = trained(whole, everyones)
    for name, model in wrapped.items():
        # Wide enough for TF32, and a tenth of what a gradient that was not averaged would make.
        if (off := (trained(model, everyones[dist.get_rank()]) - expected).abs().max()) > 2e-3:
            raise RuntimeError(f"after a step of {name}, the outputs are off by {off:.2g}")
