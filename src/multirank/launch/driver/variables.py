"""The environment variables that torchrun, the parents and the ranks are given."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Mapping

from multirank.launch.protocol import SET_BY_TORCHRUN

# Read as a process starts or a native library loads, where we cannot watch who reads what.
_READ_NATIVELY = re.compile(
    r"(_?TORCH|PYTORCH|C10|ATEN|CAFFE2|GLOG|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|HIP|ROCR|TRITON|OMP|GOMP"
    r"|KMP|MKL|OPENBLAS|ONEDNN|DNNL|LD_|DYLD_|MALLOC|GLIBC|PYTHON|LC_).*|LANG|TZ|TMPDIR"
)
_CHANGES_WITH_EVERY_TEST = "PYTEST_CURRENT_TEST"


def of_caller(*, on_nodes: bool) -> dict[str, str]:
    """The caller's variables, less an outer torchrun's, plus defaults that the caller may set."""
    defaults = {
        "OMP_NUM_THREADS": "1",  # as torchrun does for two ranks or more
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or every rank starts a pool as wide as the machine
    }
    if not on_nodes:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return defaults | {k: v for k, v in os.environ.items() if not SET_BY_TORCHRUN.fullmatch(k)}


def of_job(caller: Mapping[str, str]) -> dict[str, str]:
    variables = {k: v for k, v in caller.items() if k != _CHANGES_WITH_EVERY_TEST}
    # Or torchrun would serve a store on every interface, for as long as it lives.
    return variables | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def differences(
    parent: Mapping[str, str], caller: Mapping[str, str], read_at_import: Collection[str]
) -> list[str]:
    """The variables that a fork of this parent would be too late to honour."""
    return sorted(
        name
        for name in {name for name, _ in parent.items() ^ caller.items()}
        if name != _CHANGES_WITH_EVERY_TEST
        and (name in read_at_import or _READ_NATIVELY.fullmatch(name))
    )
