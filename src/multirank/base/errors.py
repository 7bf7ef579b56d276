"""What the `torchrun` fixture and the commands raise."""

from __future__ import annotations

from typing import Any

from multirank.base.failure import Failure


class RankError(Exception):
    """A rank failed. `rank` is the first to fail, not one whose collective broke afterwards.

    If the rank raised an exception, this is an instance of that exception's class too.
    """

    __module__ = "multirank"

    def __init__(self, text: str, rank: int, failure: Failure) -> None:
        self.args = (text,)
        self.rank = rank
        self.multirank_failure = failure

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        kind = RankTimeout if isinstance(self, RankTimeout) else RankError
        return kind, (str(self), self.rank, self.multirank_failure)


class RankTimeout(RankError):
    """The call ran past its timeout. The text has the stack of every rank still running."""

    __module__ = "multirank"


class LaunchError(RuntimeError):
    """The call could not be made, or its launcher broke. No `known_bug` accepts this."""

    __module__ = "multirank"

    @property
    def multirank_failure(self) -> Failure:
        return Failure([f"multirank.LaunchError: {self}"], broken=True)


class BadCall(LaunchError, ValueError):
    """The arguments of a call are wrong."""


class BadInput(Exception):
    """A command cannot work with what it was given. The text names the cause; the status is 2."""
