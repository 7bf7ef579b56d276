"""Tells a script's own failure from one that comes of the check, or of this machine."""

from __future__ import annotations

import re

from multirank.base import places
from multirank.base.errors import RankError, RankTimeout
from multirank.launch.gpus.placement import Placement
from multirank.oracle.mismatch import NotChecked

# How torch, accelerate and scripts themselves say that they have found no GPU.
_NEEDS_CUDA = re.compile(
    r"\bno (NVIDIA driver|CUDA|GPU|accelerator|available devices)|not compiled with CUDA"
    r"|(requires?|needs?)( at least)?( \w+)? (CUDA|GPU)|(CUDA|GPU)s? (is )?(required|not avail)"
    r"|doesn't have NCCL|NCCL is only supported|CUDA driver version|_cuda_setDevice"
    r"|accelerator device when none|object on a CUDA device|re-initialize CUDA|cuda.*is_available"
    r"|is_cuda|CUDA tensors?|be on (a |the )?(CUDA|GPU)|CUDA_HOME|nvcc|libcuda|nvml|nvidia-smi"
    r"|active drivers|from the 'CPU' backend|not (implemented|supported) (for|on) '?(CPU|Half)"
    r"|(Gloo|gloo)\b.* not support|Cannot use ReduceOp|device\.type == .cuda|Cannot access accel"
    r"|[cC]\+\+ compiler|CUDAGraph|AcceleratorError|'cpu' == 'cuda'|not support \w+ on CPU",
    re.IGNORECASE,
)
_FOR_GPUS = re.compile(
    r"\b(deepspeed|bitsandbytes|triton|apex|transformer_engine|xformers|flash_?att\w*|liger_kernel"
    r"|cupy|vllm|unsloth|mamba_ssm|causal_conv1d|megablocks|pynvml|nvidia)\b",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"Read-only file system|Value too large for defined|Invalid cross-device")
_CONFINED = re.compile(r"Permission denied|cannot be opened")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_MISSING = re.compile(r"No module named '([\w.]+)'")


def explained(
    error: BaseException, where: Placement, *, is_confined: bool, stood_in: bool
) -> BaseException:
    if not isinstance(error, RankError):
        return error
    failure = error.multirank_failure
    if failure.not_checked:
        return NotChecked(failure.not_checked)
    if isinstance(error, RankTimeout):
        is_ours = re.search(r"multirank/check/ranks/(watcher|witness|snapshots)\.py", str(error))
        why = "time ran out in the check's own work. Shrink the job, or raise --timeout"
        return NotChecked(f"{why}\n{error}") if is_ours else error
    frames = [(file, int(number)) for file, number in _FRAME.findall(str(error))]
    own = [places.line(*frame) for frame in frames if places.is_own(frame[0])]
    said = "\n".join(failure.errors)
    detail = str(error).partition("\n")[0] + (f"\nLine: {own[-1]}" if own else "")
    why = _why(said, [file for file, _ in frames], where, is_confined, stood_in)
    return NotChecked(f"{why}.\n{detail}") if why else error


def _why(said: str, files: list[str], where: Placement, is_confined: bool, stood_in: bool) -> str:
    if _REFUSED.search(said) or (is_confined and _CONFINED.search(said)):
        return (
            "the script writes to a place that this machine cannot keep apart from your files. "
            "Point it at a new folder below the current one, or add --write-in-place"
        )
    if "was killed by SIGKILL" in said:
        return (
            "a rank was killed, most likely as memory ran out: the check keeps several copies of "
            "the weights and the outputs. Shrink the model or the batch"
        )
    if where.shared and "invalid device ordinal" in said:
        return (
            "these ranks share GPUs, and the run names one of the missing ones in a way that the "
            "check cannot redirect. Check it on a machine with a GPU for each rank"
        )
    installed = "\n".join(
        file.rpartition("-packages/")[2] for file in files if "-packages/" in file
    )
    is_missing = re.search("ModuleNotFoundError|ImportError|PackageNotFoundError", said)
    library = _FOR_GPUS.search(installed) or (is_missing and _FOR_GPUS.search(said))
    if where.device == "cpu" and library:
        return (
            f"the script uses {library[1]}, which cannot run here without a GPU. Switch it off "
            "with the script's own options, or check it on a machine with GPUs"
        )
    if missing := _MISSING.search(said):
        return f"the script needs {missing[1]}, which is not installed here"
    last = files[-1] if files else ""
    is_in_cuda = re.search(r"torch/(cuda|accelerator)/|multirank/standins/", last)
    if where.device == "cpu" and (is_in_cuda or _NEEDS_CUDA.search(said)):
        advice = "add --plain-cpu if it can run on a CPU" if stood_in else "let it use the CPU"
        return (
            f"the run needs {'more of CUDA than the stand-in has' if stood_in else 'CUDA'}, and "
            f"these ranks have no GPU. Check it on a machine with one, or {advice}"
        )
    return ""
