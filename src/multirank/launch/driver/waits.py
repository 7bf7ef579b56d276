"""Reads from a rank's dumped stack which collective it waits in, and from which line."""

from __future__ import annotations

import re

from multirank.base import places

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
# Frames that only pass a call on, and so lie above the one that says what it is.
_PLUMBING = re.compile(
    r"torch/(_ops|_compile|_tensor|overrides|_dynamo/eval_frame|utils/_\w+|_library/\w+)\.py"
    r"|/multirank/standins/|/contextlib\.py"
)
_WAITS = (
    (r"torch/distributed/distributed_c10d\.py", "{}"),
    (r"torch/distributed/(_functional_collectives|_?tensor/)", "a DTensor's collective ({})"),
    (r"torch/distributed/(_composable/)?fsdp/", "a collective of FSDP ({})"),
    (r"torch/nn/parallel/distributed\.py", "a collective of DDP ({})"),
    (r"torch/distributed/|launch/gpus/staged", "a collective ({})"),
    (r"torch/cuda/", "the GPU's queue of kernels and collectives ({})"),
    (r"torch/autograd/graph\.py", "backward, which reduces gradients"),
)

Frame = tuple[str, int, str]


def _frames(stack: str) -> list[Frame]:
    """The main thread's, innermost first. faulthandler lists that thread last."""
    main_thread = stack.rpartition("(most recent call first):\n")[2]
    return [(file, int(line), name) for file, line, name in _FRAME.findall(main_thread)]


def collective(stack: str) -> str:
    """Empty if the rank is doing something else."""
    frames = [frame for frame in _frames(stack) if not _PLUMBING.search(frame[0])]
    for pattern, words in _WAITS if frames else ():
        if re.search(pattern, frames[0][0]):
            alike = [name for file, _, name in frames if re.search(pattern, file)]
            return words.format(next((n for n in alike[::-1] if n[0] != "_"), alike[0]))
    return ""


def describe(stack: str) -> str:
    """What follows `rank 0 ` in a sentence."""
    waited = collective(stack)
    lines = [places.line(file, line) for file, line, _ in _frames(stack) if places.is_own(file)]
    doing = f"waits in {waited}" if waited else "is not waiting in a collective"
    return doing + (f", at {lines[0]}" if lines else "")
