"""What a check tells its ranks, and what each rank writes down as it runs.

A journal is a file, so writing it waits for no other rank, and it outlives a crash.
"""

from __future__ import annotations

from pathlib import Path

from multirank.launch import channel
from multirank.launch.protocol import CallFolder, Message


class Orders(Message):
    steps: int
    """To be compared in full."""
    gpus_to_show: int = 0
    """How many the script is to count. Where there are none, CPU ranks stand in for them."""
    is_witness: bool = False
    resume: str = ""
    """`from` for the run that saves and goes on, and `again` for the one that is resumed."""


def orders(folder: CallFolder) -> Path:
    return folder.path / "orders"


def handover(folder: CallFolder) -> Path:
    """A folder of tensors, which the ranks fill and the witness reads."""
    return folder.path / "handover"


def copied(folder: CallFolder) -> Path:
    """Is there once the script's files have been put aside, as they were at its checkpoint."""
    return folder.path / "copied"


class Collective(Message):
    """One that the script is about to make."""

    group: str
    """A message between two ranks has a group of its own."""
    ranks: list[int]
    name: str
    size: str
    """What every rank's call must have in common."""
    line: str


class Arrived(Message):
    """At a meeting of the check's own."""

    meeting: int
    purpose: str
    line: str


class Passed(Message):
    """A backward pass."""


class Stepped(Message):
    optimizer: str
    number: int
    line: str
    rates: list[float]
    had_state: bool
    count: float | None
    """The steps that the optimizer's state says it has taken."""
    weights: dict[str, tuple[str, int]]
    """Of each tensor, which piece this rank has, and its checksum."""
    overwritten: str
    """The line that changed weights since the last step."""
    forward_line: str


class Loaded(Message):
    """A batch that a loader gave, and that was then trained on."""

    dataset: str
    """The same on ranks whose datasets give the same samples."""
    epoch: int
    samples: list[int]
    is_near_the_end: bool
    shuffles: bool
    may_repeat: bool
    share_used: float
    """The rows that the model has been given, as a part of those loaded."""
    line: str


class Saved(Message):
    step: int
    path: str
    has_shards: bool
    line: str


class Restored(Message):
    """The script has read a checkpoint."""


class Snapshot(Message):
    """What a step starts from, in a run that is compared with its resumed self."""

    step: int
    parts: dict[str, dict[str, list[float]]]
    """For the weights, the optimizer and so on: a few numbers that stand for each tensor."""


class Paused(Message):
    """Until `copied` is there."""


class Compared(Message):
    """No more steps will be compared in full."""


class Ended(Message):
    """The script has."""


Entry = (Collective | Arrived | Passed | Stepped | Loaded | Saved | Restored) | (
    Snapshot | Paused | Compared | Ended
)


def reader(folder: CallFolder, rank: int) -> channel.Reader[Entry]:
    return channel.Reader(folder.of(rank, "journal"), Entry)
