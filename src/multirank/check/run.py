"""Runs a function or a script under watch, on one rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import torch
from packaging.version import Version

from multirank.check.checked import Seen
from multirank.oracle.mismatch import NotChecked


def watched(
    train: Callable[[], object], steps: int, end: Callable[[Seen | NotChecked], NoReturn]
) -> Seen:
    """`end` is called from the middle of the run, so that none of its own ending is carried out."""
    if Version(torch.__version__).release < (2, 5):
        raise NotChecked(
            f"checking a run needs torch 2.5 or newer, and this is {torch.__version__}"
        )
    from multirank.check import hooks, needs, watcher
    from multirank.standins import needed

    def seen() -> Seen:
        for optimizer, count in watching.behind().items():
            if count < watching.seen.steps:
                name = type(optimizer).__name__
                watching.seen.not_compared.add(f"steps after {count} of an optimizer, {name}")
        if watching.recorder.wrapping.began_on_meta:
            watching.seen.not_compared.add("how weights and buffers were filled in after meta")
        watching.seen.standins = needed.in_use()
        return watching.seen

    watching = watcher.Watcher(steps, lambda: end(seen()))
    needs.before_the_run()
    needs.after_joining()
    hooks.Hooks(watching, end).install()
    try:
        train()
    except torch._dynamo.exc.Unsupported as error:
        if "call_watched_by_multirank" not in str(error):
            raise
        raise NotChecked(
            "a function that is compiled with fullgraph=True calls the model, and the check must "
            "break the graph there. Compile the model itself, or leave fullgraph out"
        ) from None
    return seen()
