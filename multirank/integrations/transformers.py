"""transformers, and accelerate, which its Trainer runs on."""

from __future__ import annotations

import os
import sys

PARALLEL_HOOKS = ("transformers.integrations.tensor_parallel", "transformers.distributed")
"""The modules whose hooks, or functions in place of `forward`, apply a model's own plans."""


def use_cpu_ranks() -> None:
    """Without this, accelerate takes a machine with no GPU to mean that each rank trains alone."""
    os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def standins() -> list[str]:
    return ["accelerate told to use CPU ranks"] if "accelerate.state" in sys.modules else []
