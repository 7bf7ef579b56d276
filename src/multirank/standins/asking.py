"""Gives a script and its libraries another answer than torch and torchao get."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_SEE_THE_TRUTH = {"torch", "torchao", "multirank", "triton", "functorch"}


def show(home: Any, name: str, answer: Callable[..., Any]) -> None:
    setattr(home, name, for_scripts(getattr(home, name), answer))


def for_scripts(real: Callable[..., Any], answer: Callable[..., Any], own: bool = False) -> Any:
    """With `own`, not for libraries either: they ask so before they use what only a GPU has."""

    @functools.wraps(real)
    def by_who_asks(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which cannot look at a frame
            return answer(*args, **kwargs)
        frame = sys._getframe(1)
        knows = frame.f_globals.get("__name__", "").partition(".")[0] in _SEE_THE_TRUTH
        knows |= own and "-packages/" in frame.f_code.co_filename
        return (real if knows else answer)(*args, **kwargs)

    return by_who_asks
