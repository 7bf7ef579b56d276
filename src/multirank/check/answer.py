"""A check as a call: what is sent to the ranks, and what their answers come to."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from multirank.base.errors import BadCall, RankError
from multirank.check.checked import Checked, Seen
from multirank.launch import payload
from multirank.launch.driver import caller
from multirank.launch.driver.launcher import Launched
from multirank.launch.gpus.placement import Placement
from multirank.launch.protocol import Script, Watch
from multirank.oracle import verdict
from multirank.oracle.mismatch import NotChecked

Target = Callable[..., object] | str | os.PathLike[str]

# How torch, accelerate and scripts themselves say that they have found no GPU.
_NEEDS_CUDA = re.compile(
    r"\bno (NVIDIA driver|CUDA|GPU|accelerator|available devices)|not compiled with CUDA"
    r"|(requires?|needs?)( at least)?( \w+)? (CUDA|GPU)|(CUDA|GPU)s? (is )?(required|not avail)"
    r"|doesn't have NCCL|NCCL is only supported|CUDA driver version|_cuda_setDevice"
    r"|accelerator device when none|object on a CUDA device|re-initialize CUDA|cuda.*is_available",
    re.IGNORECASE,
)
_NEVER_COMPARED = "the loss function and the data, which the reference takes from the run"
_SHARED = "NCCL: the ranks shared GPUs, and their collectives went through host memory"


def watch(steps: int) -> Watch:
    return Watch("multirank.check.run:watched", steps)


def target(
    given: Target, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Script | None, bytes]:
    """The script, or else the payload."""
    __tracebackhide__ = True
    if callable(given):
        return None, payload.dump_call(given, args, kwargs)
    if not isinstance(given, str | os.PathLike):
        raise BadCall(f"check needs a function or the path of a script, not {given!r}")
    found = caller.script(given, args)
    if kwargs:
        raise BadCall(f"a script takes no keyword arguments, and was given {', '.join(kwargs)}")
    return found, b""


def conclude(launched: Launched, steps: int) -> Checked:
    """Raises `Mismatch`, `NotChecked`, or the run's own error."""
    __tracebackhide__ = True
    if (error := launched.outcome.error) is not None:
        raise _explained(error, launched.where)
    seen: list[Seen] = launched.outcome.values
    verdict.judge(seen)
    if not all(rank.steps for rank in seen):
        raise NotChecked(
            "the run ended with no optimizer step after a backward pass. Steps are seen where "
            "they are taken by a torch.optim.Optimizer, in the processes that torchrun starts"
        )
    checked = Checked.of(seen)
    if checked.hidden and all(row.kind != "gradient" for row in checked.compared):
        raise NotChecked("every gradient is too noisy to compare. Take more steps, or more tokens")
    missed = [f"steps after {checked.steps}: the run ended there"] * (checked.steps < steps)
    missed += [_SHARED] * (launched.where.backend == "staged" and checked.device != "cpu")
    not_compared = [_NEVER_COMPARED, *missed, *checked.not_compared]
    return dataclasses.replace(checked, not_compared=not_compared)


def _explained(error: BaseException, where: Placement) -> BaseException:
    if not isinstance(error, RankError):
        return error
    failure = error.multirank_failure
    if failure.not_checked:
        return NotChecked(failure.not_checked)
    headline = str(error).partition("\n")[0]
    if where.shared and any("invalid device ordinal" in text for text in failure.errors):
        return NotChecked(
            "these ranks share GPUs, and the run names one of the missing ones in a way that the "
            f"check cannot redirect. Check it on a machine with a GPU for each rank.\n{headline}"
        )
    is_in_cuda = any(place.endswith("torch/cuda/__init__.py") for place in failure.places)
    if where.device == "cpu" and (is_in_cuda or any(map(_NEEDS_CUDA.search, failure.errors))):
        return NotChecked(
            "the run needs CUDA, and these ranks have no GPU. Check it on a machine with one, "
            f"or let it fall back to the CPU and gloo.\n{headline}"
        )
    return error
