"""What several of the harness's tests share."""

import contextlib
import time

import psutil

import multirank

COLD = ("--multirank-launch=cold", "--multirank-device=cpu")


def my_rank():
    import torch.distributed as dist

    return dist.get_rank()


def sum_of_ranks():
    import torch
    import torch.distributed as dist

    total = torch.tensor([dist.get_rank()], device=multirank.device())
    dist.all_reduce(total)
    return int(total)


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
