"""Which GPUs torch can use, found without importing torch or touching CUDA in this process."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass

_PROBE = """
import json, torch, torch.distributed as dist
gpus, why = [], ""
if not (torch.version.cuda or torch.version.hip):
    why = "this torch is a CPU build"
elif not torch.cuda.is_available():
    why = f"torch, built for CUDA {torch.version.cuda or torch.version.hip}, finds no usable GPU"
    try:
        torch.cuda.init()
    except Exception as error:  # such as a driver that is too old for this build
        why += ": " + " ".join(str(error).split())[:300]
elif not dist.is_nccl_available():
    why = "this torch has no NCCL"
else:
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        gpus.append([gpu.name, str(getattr(gpu, "uuid", ""))])
print()
print(json.dumps([gpus, why]))
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    selector: str
    """What selects it in CUDA_VISIBLE_DEVICES."""
    identity: str
    """The same in every process, whether that one lists its GPUs by index or by UUID."""


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    why_none: str = ""
    unused: bool = False
    """Whether the machine has a GPU's driver, though torch can use no GPU."""


def detect() -> Hardware:
    return _detect(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _detect(visible: str | None) -> Hardware:
    if visible is not None and visible.strip() in ("", "-1"):
        return Hardware(why_none="CUDA_VISIBLE_DEVICES hides every GPU", unused=_has_driver())
    if not _has_driver():
        if os.path.exists("/dev/nvidiactl"):
            why = "libcuda.so.1 cannot be loaded: is the driver's library in this container?"
            return Hardware(why_none=why, unused=True)
        return Hardware(why_none="there is no GPU driver")
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=300, cwd="/"
        )
    except subprocess.TimeoutExpired:
        return Hardware(why_none="asking torch for its GPUs hung", unused=True)
    if probe.returncode != 0:
        last_line = probe.stderr.strip().rpartition("\n")[2]
        return Hardware(why_none=f"asking torch for its GPUs failed: {last_line}", unused=True)
    found, why_none = json.loads(probe.stdout.splitlines()[-1])
    return Hardware(identify(found, visible), why_none, unused=not found)


def identify(found: list[list[str]], visible: str | None) -> tuple[Gpu, ...]:
    """`found` has the name and UUID of each GPU, in the order of `visible`."""
    selectors = visible.split(",") if visible else [str(index) for index in range(len(found))]
    uuids = [uuid for _, uuid in found]
    # Old releases give no UUID, and the slices of a partitioned GPU may share one.
    unique = all(uuids) and len(set(uuids)) == len(uuids)
    return tuple(
        Gpu(name, selector.strip(), uuid if unique else selector.strip())
        for (name, uuid), selector in zip(found, selectors, strict=False)
    )


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")
    return True
