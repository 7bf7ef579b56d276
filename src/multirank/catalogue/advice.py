"""What to do next about an error that is no known bug, by its kind."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from multirank.bugs.logs import Collective, Log

_CHECK = "`multirank check SCRIPT`"
_MOST_COLLECTIVES = 8


@dataclass(frozen=True)
class Kind:
    name: str
    match: str
    step: str
    role: Literal["cause", "waiting", "echo", "launcher"] = "cause"
    """A rank may be waiting for another that has failed, or echo the end of another."""


# The first that matches counts.
KINDS = (
    Kind(
        "out of GPU memory",
        r"OutOfMemoryError|(?i:CUDA|HIP|XPU)( error:| failure \d)? '?out of memory|_ALLOC_FAILED",
        "Lower the batch or the length, checkpoint activations, or shard with FSDP2. `multirank "
        "preflight CONFIG --batch N --length N --gpu-memory GIB` estimates each rank's peak. If "
        "much is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    Kind(
        "ranks built different models",
        r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same",
        "Print the parameters' names and shapes on each rank, just before DDP. If a rank reports "
        "none at all, it never got that far: look at what it did earlier.",
    ),
    Kind(
        "the ranks could not meet",
        r"EADDRINUSE|[Aa]ddress already in use|Rendezvous\w*Error|client socket has (timed|failed)"
        r"|waiting for clients|initializing torch\.distributed using env://",
        "Start every node with torchrun, with the same number of nodes and an address that all can "
        "reach. If the port is taken, end the earlier job or choose another with --master-port.",
    ),
    Kind(
        "a collective timed out",
        r"collective operation timeout|Timed out waiting \d+ ?ms|failed to pass monitoredBarrier"
        r"|[Ss]ocket Timeout|wait timeout after|watchdog got stuck|NCCL operations have failed or"
        r"|collective timeout|Timeout at NCCL work",
        "Most often, some rank did not make the others' collective. Look for one under `if rank "
        "== 0`, for ranks with different numbers of batches, and for long work on one rank, such "
        f"as saving or evaluating. {_CHECK} runs the script on small ranks, and finds collectives "
        "that differ. For the real job's stacks, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and "
        "TORCH_NCCL_DUMP_ON_TIMEOUT=1.",
        "waiting",
    ),
    Kind(
        "ranks made different collectives",
        r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes"
        r"|Received data size doesn't match",
        f"The ranks disagree on a collective or on its size. {_CHECK} finds the first such call.",
    ),
    Kind(
        "another rank ended first",
        r"Connection (closed|reset) by (remote )?peer|ncclRemoteError|remote process exited"
        r"|NCCL communicator was aborted|[Ff]ailed to recv, got 0 bytes|Broken pipe",
        "This rank only lost its peer. Look at the logs of the other ranks and nodes, for the "
        "earliest error. If there is none, see whether `dmesg` shows a process killed for memory.",
        "echo",
    ),
    Kind(
        "two ranks share a GPU",
        r"Duplicate GPU detected|invalid device ordinal",
        "Start no more ranks on a node than it has visible GPUs, and call "
        "`torch.cuda.set_device(LOCAL_RANK)` before the first collective.",
    ),
    Kind(
        "a GPU kernel failed",
        r"device-side assert|illegal memory access|unspecified launch failure|misaligned address"
        r"|CUBLAS_STATUS_EXECUTION_FAILED|uncorrectable (ECC|NVLink)",
        "Kernels fail later than they are called, so this traceback may mislead: run again with "
        "CUDA_LAUNCH_BLOCKING=1. An assert is most often a token or label out of range, which a "
        "step on the CPU names. If it is always the same GPU, suspect that GPU.",
    ),
    Kind(
        "NCCL failed",
        r"nccl(System|Internal|UnhandledCuda)Error|ncclInvalid|NCCL [Ee]rror",
        "Run again with NCCL_DEBUG=INFO, and read the first line with WARN. Common causes are too "
        "little /dev/shm in a container, the wrong NCCL_SOCKET_IFNAME, and a driver that is older "
        "than torch's CUDA.",
    ),
    Kind(
        "a parameter got no gradient under DDP",
        r"Expected to have finished reduction in the prior iteration",
        "Set TORCH_DISTRIBUTED_DEBUG=DETAIL to get its name. Freeze or remove it, or pass "
        "`find_unused_parameters=True` to DDP.",
    ),
    Kind(
        "a parameter got two gradients under DDP",
        r"mark a variable ready only once",
        "Checkpoint activations with `use_reentrant=False`, and use no parameter outside the "
        "wrapped model's forward.",
    ),
    Kind(
        "a plain tensor met a DTensor",
        r"got mixed torch\.Tensor and DTensor",
        "Make the plain one a DTensor with `DTensor.from_local` or `distribute_tensor`, or the "
        "other plain with `full_tensor()`. Under FSDP2, weights are whole only inside a call of "
        "their module: call `model(...)`, not `model.forward(...)` or another method.",
    ),
    Kind(
        "DTensor lacks an operator",
        r"does not have a sharding strategy",
        "Apply it to `to_local()` or `full_tensor()`, or try a newer torch.",
    ),
    Kind(
        "recomputing took another path",
        r"CheckpointError",
        "A checkpointed block must do the same both times. Look in it for a cache, for routing "
        "that is not deterministic, and for weights that were freed or cast in between. "
        "`torch.utils.checkpoint.set_checkpoint_debug_enabled(True)` lists both runs' operators.",
    ),
    Kind(
        "a checkpoint does not fit the model",
        r"in loading state_dict for|Missing key in checkpoint|Size mismatch between saved",
        "Compare the names and shapes on both sides. DDP adds `module.` to names and compiling "
        "`_orig_mod.`; `torch.distributed.checkpoint.state_dict.get_model_state_dict` drops both.",
    ),
    Kind(
        "tensors are on different devices",
        r"Expected all tensors to be on the same device",
        "Move the model and each batch to this rank's own GPU, and load with `map_location`.",
    ),
    Kind(
        "compiling failed",
        r"torch\._(dynamo|inductor)\.exc\.",
        "Run once with TORCHDYNAMO_DISABLE=1. If that works, try the backends `eager` and "
        "`aot_eager` to find the stage at fault, and under DDP set "
        "`torch._dynamo.config.optimize_ddp = False`.",
    ),
    Kind(
        "a process was killed",
        r"SIGKILL|exitcode ?: -9\b|killed by signal: Killed",
        "That is most often the host's memory running out: `dmesg` or the scheduler says. Build "
        "the model on the meta device, and use fewer workers for loading data.",
        "echo",
    ),
    Kind(
        "a process crashed",
        r"SIGSEGV|Segmentation fault|exitcode ?: -11\b|SIGBUS|Bus error",
        "Run again with PYTHONFAULTHANDLER=1, which prints the stack. Extensions must be built "
        "for this torch. For a bus error, give the container more /dev/shm.",
        "echo",
    ),
    Kind(
        "the job was stopped from outside",
        r"SignalException|KeyboardInterrupt",
        "Look for a scheduler's time limit or preemption, or a closed terminal. If you stopped it "
        f"because it hung, {_CHECK} finds collectives that differ between ranks.",
        "echo",
    ),
    Kind(
        "only the launcher's report is here",
        r"ChildFailedError|CalledProcessError.*(python|torchrun|deepspeed)|ProcessExitedException"
        r"|Signal \d+ \(SIG|exitcode ?: -\d|Fatal Python error: Aborted",
        "The rank's own error came earlier, or went to another file. Give `explain` the whole "
        "output, with standard error; torchrun's `--tee 3` keeps that of each rank.",
        "launcher",
    ),
)
OTHER = Kind(
    "an error of no common kind",
    "",
    "See whether it fails on one process too. If it does not, `multirank check SCRIPT` compares "
    "the ranks with one process.",
)


def kind_of(text: str) -> Kind:
    flat = " ".join(text.split())
    return next((kind for kind in KINDS if re.search(kind.match, flat)), OTHER)


def collectives(log: Log) -> Iterator[str]:
    """Where NCCL's watchdog found each rank, and what follows from that."""
    ranks: dict[Collective, list[int]] = defaultdict(list)
    for rank, collective in sorted(log.timeouts.items()):
        ranks[collective].append(rank)
    for one in sorted(ranks, key=lambda one: len(ranks[one]))[:_MOST_COLLECTIVES]:
        number = "" if one.number is None else f" number {one.number}"
        size = "" if one.size is None else f", of {one.size:,} element{'s' * (one.size != 1)}"
        yield f"{in_words(ranks[one])}: in {one.kind}{number}{size}"
    if len(ranks) > _MOST_COLLECTIVES:
        yield f"and {len(ranks) - _MOST_COLLECTIVES} more collectives"
    if not ranks:
        return
    # A log may be of one node alone, and nodes seldom have more than eight ranks.
    seen = {*log.timeouts, *log.ranks}
    if silent := set(range(min(seen) // 8 * 8, max(seen) + 1)) - log.timeouts.keys():
        yield f"{in_words(silent)}: no timeout in this log, so perhaps in no collective at all"
    if len(ranks) > 1:
        yield "If those ranks share a process group, they have fallen out of step."
    elif not silent:
        yield "If those are all its ranks, they agree: suspect the network or a GPU too."


def in_words(ranks: Iterable[int]) -> str:
    ordered, spans = sorted(ranks), []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"
