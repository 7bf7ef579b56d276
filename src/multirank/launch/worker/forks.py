"""Imports modules in a process that must stay forkable, which one that has started CUDA is not.

Each import is tried in a throwaway fork. Many that start CUDA only ask what kind of GPU there is:
for those, another fork asks, and this process passes on the answer.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
# `get_device_capability`, `get_device_name` and Inductor's `has_triton` all come down to these.
_QUESTIONS = ("get_device_properties", "current_device")


def import_sparing_cuda(
    modules: Sequence[str], load: Callable[[str], None], gpus_are_alike: bool
) -> list[str]:
    """Returns those that were left out. Unlike GPUs get no answers: a rank may get any of them."""

    def with_answers(module: str) -> None:
        with _answering():
            load(module)

    left_out = []
    for module in modules:
        ways = (load, with_answers) if gpus_are_alike else (load,)
        if way := next((w for w in ways if _spares_cuda(functools.partial(w, module))), None):
            way(module)
        else:
            left_out.append(module)
    return left_out


def _spares_cuda(action: Callable[[], None]) -> bool:
    def trial() -> bool:
        action()
        return _in_fork(_cuda_is_usable)

    try:
        return _in_fork(trial)
    except ChildProcessError:
        return False


def _cuda_is_usable() -> bool:
    import torch

    return not torch.cuda._is_in_bad_fork()


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    import torch

    real = {name: getattr(torch.cuda, name) for name in _QUESTIONS}

    @functools.cache
    def answer(name: str) -> Any:
        def ask() -> Any:
            vars(torch.cuda).update(real)
            return _as_data(real[name](0) if name == "get_device_properties" else real[name]())

        return _in_fork(ask)

    def question(name: str, *args: Any, **kwargs: Any) -> Any:
        # A module may keep this function, and call it on a rank.
        is_over = getattr(torch.cuda, name) is real[name]
        return real[name](*args, **kwargs) if is_over else answer(name)

    vars(torch.cuda).update({name: functools.partial(question, name) for name in real})
    try:
        yield
    finally:
        vars(torch.cuda).update(real)


def _as_data(answer: Any) -> Any:
    if isinstance(answer, int):
        return answer
    values = {name: getattr(answer, name) for name in dir(answer) if not name.startswith("_")}
    return types.SimpleNamespace(**{n: v for n, v in values.items() if isinstance(v, int | str)})


def _in_fork(function: Callable[[], T]) -> T:
    """Raises ChildProcessError if it raised or crashed."""
    readable, writable = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writable, pickle.dumps(function()))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writable)
    with os.fdopen(readable, "rb") as pipe:
        if os.waitpid(pid, 0)[1] != 0:
            raise ChildProcessError("a throwaway fork failed")
        result: T = pickle.load(pipe)
        return result
