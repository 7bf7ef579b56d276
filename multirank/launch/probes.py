"""Functions that the launcher runs on ranks, to learn what works on this machine."""

from __future__ import annotations

from multirank.launch.current import device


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
