"""Chooses the stand-ins, by what a run does. Call these on a rank, before it does that."""

from __future__ import annotations

from collections.abc import Callable

from multirank.recipe import Recipe
from multirank.standins import (
    accelerator,
    active,
    arithmetic,
    attention,
    builds,
    float8,
    gloo,
    inductor,
    ring,
    streams,
)

# By the words of a recipe, or by what no recipe says.
_FOR: dict[str, tuple[Callable[[], object], ...]] = {
    "any script": (
        inductor.random_numbers_as_eager_does,
        inductor.scalar_kernels,
        arithmetic.summing_in_fp32,
    ),
    "a script as it is": (accelerator.use_cpu_ranks,),
    "a script's own collectives": (gloo.for_averages, inductor.cache_for_each_rank),
    "any test": (builds.quickly, inductor.cache_for_each_rank, arithmetic.summing_in_fp32),
    "compiling without numbers": (builds.quickly,),
    "flat collectives": (gloo.for_data_parallel,),
    "fsdp1": (gloo.for_data_parallel, streams.for_fsdp1),
    "fsdp2": (gloo.for_data_parallel, streams.for_fsdp2),
    "offload": (streams.for_offload,),
    "tp": (gloo.for_partial_averages,),
    "a script's tp": (gloo.for_partial_averages, attention.on_dtensors),
    "all-to-all": (gloo.for_resharding,),
    "pipeline": (gloo.for_pipelines,),
    "pipeline without batched messages": (gloo.for_greetings,),
    "context": (ring.for_cpu,),
    "float8": (gloo.for_float8,),
    "float8 kernels": (float8.with_cudas_rules,),
    "transformers' plans": (accelerator.as_the_ranks_device,),
}
# These keep the suite's own cells quick, or comparable with eager code.
_FOR_RECIPES: dict[str, Callable[[], object]] = {
    "mixed|bf16|float8|mxfp8|muon": arithmetic.through_fp32,
    "offload": streams.for_offload,
    "float8|mxfp8 inductor model": inductor.rounding_as_eager_does,
    "lora inductor": inductor.random_numbers_as_eager_does,
}


def by(what: str) -> None:
    for apply in _FOR[what]:
        apply()


def for_cuda(gpus: int) -> None:
    from multirank.standins import cuda  # which names much that torch 2.1 has not

    cuda.stand_in(gpus)


def by_recipe(job: Recipe) -> None:
    for wanted, apply in _FOR_RECIPES.items():
        if job.has(wanted):
            apply()


def in_use() -> set[str]:
    """Some are only settings, which count once what they change has run."""
    inductor.note_if_used()
    accelerator.note_if_used()
    return set(active.NAMES)
