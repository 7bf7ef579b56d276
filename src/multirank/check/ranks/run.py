"""Runs a function or a script under watch, on one rank."""

from __future__ import annotations

import functools
import os
import pickle
import warnings
from collections.abc import Callable
from typing import NoReturn

import torch
from packaging.version import Version

from multirank.check import journal
from multirank.check.checked import Seen
from multirank.launch import channel
from multirank.launch.protocol import CallFolder
from multirank.oracle.mismatch import NotChecked


def watched(
    train: Callable[[], object], folder: CallFolder, end: Callable[[NotChecked | None], NoReturn]
) -> None:
    """`end` is called from the middle of the run, so that none of its own ending is carried out."""
    if Version(torch.__version__).release < (2, 5):
        raise NotChecked(
            f"checking a run needs torch 2.5 or newer, and this is {torch.__version__}"
        )
    from multirank.check.ranks import hooks, needs, starts
    from multirank.standins import needed

    rank, seen, pid = int(os.environ["RANK"]), Seen("fp32"), os.getpid()
    orders = channel.load(journal.orders(folder), journal.Orders)

    def write(entry: journal.Entry) -> None:
        if os.getpid() == pid:
            append(entry)

    def save() -> None:
        seen.standins = needed.in_use()
        (draft := folder.of(rank, "draft")).write_bytes(pickle.dumps(seen))
        draft.replace(folder.of(rank, "seen"))

    if orders.is_witness:  # such as FSDP's, that one rank has nothing to shard
        warnings.simplefilter("ignore")
    append = functools.partial(channel.append, folder.of(rank, "journal"))
    needs.before_the_run(orders.gpus_to_show)
    needs.after_joining()
    starts.as_under_torchrun(folder, end)
    hooks.Hooks(orders, folder, seen, write, save, end).install()
    try:
        train()
    except torch._dynamo.exc.Unsupported as error:
        if "call_watched_by_multirank" not in str(error).partition("from user code")[0]:
            raise
        raise NotChecked(
            "a function that is compiled with fullgraph=True calls the model, and the check must "
            "break the graph there. Compile the model itself, or leave fullgraph out"
        ) from None
    finally:
        if os.getpid() == pid:
            save()
    write(journal.Ended())
