"""The two ways in which a check does not pass, and what a mismatch found, as data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from multirank.base.failure import Failure


@dataclass(frozen=True)
class Finding:
    """One tensor that is off, on one rank."""

    step: int
    kind: str
    """A key of `tolerances.TOLERANCES`, such as `gradient`; or `feature`."""
    tensor: str
    rank: int
    size: float
    """The norm of the difference, as a part of the reference's norm."""
    allowed: float
    factor: float | None = None
    """How many times the reference it is, where that has a meaning."""
    problem: str = ""
    """`missing` or `unexpected`, where there was no pair of tensors to compare."""


class Mismatch(AssertionError):
    """The run raised nothing, and trained something other than one process would.

    `findings` has each tensor that is off, in the first step in which it is.
    """

    __module__ = "multirank"

    def __init__(
        self,
        text: str = "",
        findings: Sequence[Finding] = (),
        ranks: int = 0,
        module: str = "",
        reason: str = "",
    ) -> None:
        super().__init__(text)
        self.findings = list(findings)
        self.ranks = ranks
        self.module = module
        """The module nearest to the cause; empty for the model as a whole."""
        self.reason = reason
        self.names: list[str] = []
        """From `check`: the name of each thing that it found, as `allow` takes them."""

    def as_data(self) -> dict[str, Any]:
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        return {
            "ranks": self.ranks,
            "module": self.module,
            "reason": self.reason,
            "findings": findings,
        }

    @property
    def multirank_failure(self) -> Failure:
        headline = str(self).partition("\n")[0]
        errors = [f"multirank.Mismatch: {headline}"]
        return Failure(errors, mismatch=self.as_data() if self.findings else None)


class NotChecked(Exception):
    """The run could not be followed, or took no step. No `known_bug` accepts this."""

    __module__ = "multirank"

    @property
    def multirank_failure(self) -> Failure:
        return Failure([f"multirank.NotChecked: {self}"], broken=True, not_checked=str(self))
