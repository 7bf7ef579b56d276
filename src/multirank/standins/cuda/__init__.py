"""Runs a script that was written for GPUs on CPU ranks.

The script and its libraries see a GPU for each rank (`machine`), and what they put on one lands on
the CPU (`devices`). `kernels` has what the CPU then lacks, and `attention` is for flash-attn.
"""

from __future__ import annotations

import functools

from multirank.standins import active
from multirank.standins.cuda import attention, devices, kernels, libraries, machine

NAME = "CUDA"


@functools.cache
def stand_in(gpus: int) -> None:
    devices.to_the_cpu(functools.partial(active.note, NAME))
    machine.show_gpus(gpus)
    kernels.add()
    attention.offer()
    libraries.adapt()
