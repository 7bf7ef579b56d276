"""What every launcher runs on its ranks. Each body checks its own result."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist


def all_reduce() -> None:
    total = torch.ones(8)
    dist.all_reduce(total)
    assert total[0] == dist.get_world_size()


def fsdp2_step() -> None:
    _step(compiled=False)


def compiled_step() -> None:
    _step(compiled=True)


def _step(compiled: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU()) for _ in range(2)]
    model = torch.nn.Sequential(*blocks)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if compiled:
        torch.compiler.reset()  # so that ranks which are reused compile too
        for block in blocks:
            block.forward = torch.compile(block.forward, backend="aot_eager")
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    before = blocks[0][0].weight.to_local().clone()
    model(torch.randn(8, 128)).square().mean().backward()
    optimizer.step()
    assert not torch.equal(blocks[0][0].weight.to_local(), before)


def again_and_again(body: str, repeats: int) -> list[float]:
    """The floor: the body in ranks that are up, and have run it once."""
    seconds = []
    for _ in range(repeats + 1):
        dist.barrier()
        started = time.perf_counter()
        globals()[body]()
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


if __name__ == "__main__":  # under a bare torchrun
    import os
    import sys

    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.barrier()
    os._exit(0)
