"""Scalar C++ where Inductor would write Triton for a GPU.

Vector kernels cost each rank a probe of every instruction set, and take the C++ compiler several
times as long. Tracing, partitioning, fusion and the handling of collectives are the same for both.
"""

from __future__ import annotations

import torch._inductor.config
from torch._dynamo.utils import counters

import multirank
from multirank.compat import active

NAME = "scalar C++ from Inductor"


def scalar_kernels() -> None:
    if multirank.device().type == "cpu":
        torch._inductor.config.cpp.vec_isa_ok = False


def note_if_used() -> None:
    if multirank.device().type == "cpu" and any(counters["inductor"].values()):
        active.note(NAME)
