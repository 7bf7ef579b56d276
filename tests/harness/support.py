"""What several of the harness's tests share."""

import contextlib
import signal
import time

import psutil

import multirank
from multirank.results import file
from multirank.results.record import BugResult, Record, Run, Setting

COLD = ("--multirank-launch=cold", "--multirank-device=cpu")
MODEL_NAMES = {
    "Qwen/Qwen3-8B": "qwen3",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
    "Qwen2.5-7B-Instruct": "qwen2",
    "gemma-3": "gemma3",
    "google/gemma-2b": "gemma",
    "google/gemma-3n-E4B-it": "gemma3n",
    "DeepSeek-V3": "deepseek_v3",
    "DeepSeek-R1-Distill-Llama-8B": "llama",
    "Llama 3": "llama",
    "meta-llama/Llama-4-Scout-17B-16E": "llama4",
    "mistralai/Mixtral-8x7B-v0.1": "mixtral",
    "microsoft/phi-4": "phi3",
}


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


def heed_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def record(name, verdict="passed", bug=None, **more):
    bugs = [BugResult(bug, more.pop("when", "torch>=2.5"), verdict)] if bug else []
    return Record(name, verdict, bugs, **{"device": "cpu", **more})


def run_of(*records, torch="2.7.1", torchao="0.11.0", complete=True, **setting):
    versions = {"torch": torch, "torchao": torchao}
    defaults = {"started": "2026-01-01T00:00:00+00:00", "device": "cpu", "backend": "gloo"}
    return Run(
        Setting(versions=versions, **defaults | setting), {r.id: r for r in records}, complete
    )


def saved(path, run):
    file.write(path, run)
    return str(path)


def nightly(day):
    return f"99.0.0.dev2026010{day}"
