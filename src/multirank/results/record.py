"""What is recorded of a test and of a run. docs/results.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from multirank.bugs.verdicts import FAILING, WORST_FIRST

T = TypeVar("T")

NOT_FINITE = 1e308
"""The `mismatch_size` of NaN or infinity, for which JSON has no number."""


@dataclass
class BugResult:
    id: str
    when: str
    verdict: str


@dataclass
class Record:
    id: str
    verdict: str
    bugs: list[BugResult] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    device: str | None = None
    backend: str | None = None
    launch: str | None = None
    duration: float = 0.0
    signature: str = ""
    mismatch_size: float = 0.0
    reruns: int = 0
    failure: str = ""
    skip_reason: str = ""
    rerun: str = ""
    drawn: bool = False
    """Whether it was chosen by chance, so that another run need not have it."""
    shared_gpus: bool = False
    standins: list[str] = field(default_factory=list)
    gaps: dict[str, list[float]] = field(default_factory=dict)
    """For each kind of comparison, the gap that came nearest to its tolerance, and that."""
    date: str = ""
    """When it ended. A sweep's file holds records of many runs, so its head cannot say."""
    commit: str = ""
    commit_date: str = ""

    @property
    def has_failed(self) -> bool:
        return self.verdict in FAILING

    def verdict_of(self, bug_id: str) -> str:
        """The worst among a bug's markers, of which a test has one for each form of the bug."""
        return min((bug.verdict for bug in self.bugs if bug.id == bug_id), key=WORST_FIRST.index)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Record:
        """Raises ValueError, with the cause, for data of another shape."""
        record = _build(cls, data)
        for verdict in (record.verdict, *(bug.verdict for bug in record.bugs)):
            if verdict not in WORST_FIRST:
                raise ValueError(f"{verdict!r} is not a verdict")
        return record


@dataclass
class Setting:
    """Where and when a run took place."""

    started: str
    versions: dict[str, str | None]
    device: str
    backend: str
    torch_commit: str | None = None
    machine: str = ""
    cores: int = 0
    gpus: list[str] = field(default_factory=list)
    nproc: int = 2
    sweep: str = ""
    seed: int = 0
    selection: str = ""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Setting:
        return _build(cls, data)


@dataclass
class Run:
    setting: Setting
    records: dict[str, Record]
    complete: bool


def _build(kind: type[T], data: object) -> T:
    """Fields that this version doesn't know are passed over: a later one may add some."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("$.", "")) from None
