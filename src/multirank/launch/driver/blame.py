"""Decides which rank a failed call is about, and words the one error that the test sees."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence

import pytest

from multirank.base import output
from multirank.base.errors import RankError, RankTimeout
from multirank.base.failure import Failure, describe
from multirank.launch import payload
from multirank.launch.driver import waits
from multirank.launch.driver.ranks import RankState
from multirank.launch.protocol import Dumped, Exited, Failed, GaveUp, Kind, Started

_IN_A_COLLECTIVE = re.compile(
    r"torch/distributed/(distributed_c10d|_functional_collectives)\.py|launch/gpus/staged"
)


def is_settled(ranks: Sequence[RankState]) -> bool:
    """Whether waiting longer could not change who is blamed. A skip settles nothing."""
    troubled = [rank for rank in ranks if rank.is_in_trouble]
    return all(rank.is_over for rank in troubled) and not all(
        rank.is_bystander or rank.saw(GaveUp) for rank in troubled
    )


def culprit(ranks: Sequence[RankState]) -> RankState:
    """A skip on one rank never hides a real failure on another."""
    troubled = [rank for rank in ranks if rank.is_in_trouble]
    return min(troubled, key=lambda rank: (rank.is_bystander, rank.saw(GaveUp), rank.since))


def died_in_a_collective(rank: RankState) -> bool:
    """Of a segfault in a collective's own call, or in a thread without Python, as gloo's are."""
    exited, dump = rank.last(Exited), rank.stack()
    if exited is None or exited.status != -signal.SIGSEGV or not dump:
        return False
    frames = re.findall(r'File "(.*)"', dump.partition("Current thread")[2].partition("\n\n")[0])
    callers = [file for file in frames if not file.endswith("torch/_ops.py")]
    return not callers or _IN_A_COLLECTIVE.search(callers[0]) is not None


def error_of(rank: RankState) -> BaseException:
    if gave_up := rank.last(GaveUp):
        error: BaseException = getattr(pytest, gave_up.how).Exception(gave_up.reason)
        return error
    if failed := rank.last(Failed):
        text = f"rank {rank.name} {failed.stage}: {failed.headline}\n\n{failed.traceback.rstrip()}"
        return _like(failed.kind, RankError(output.shorten(text), rank.name, failed.failure))
    if exited := rank.last(Exited):
        text = f"rank {rank.name} {describe_exit(exited.status)}"
        text += "" if rank.may_exit else " before it returned"
    else:
        text = f"rank {rank.name} raised an exception, and hung while describing it"
    if stack := rank.stack():
        text += f"\n\n{stack}"
    if stderr := rank.stderr():
        text += f"\n\nThe end of its stderr:\n{stderr}"
    return RankError(text, rank.name, Failure.from_text(text, broken=not rank.saw(Started)))


def _like(kind: Kind | None, error: RankError) -> RankError:
    """The error as an instance of the rank's own class too, or of the nearest base that can be.

    multirank's own classes say what the driver has concluded, so a rank's are passed over.
    """
    for theirs in payload.classes_of(kind) if kind else ():
        if theirs.__module__.partition(".")[0] != "multirank":
            with contextlib.suppress(Exception):  # a final class, or one with a layout of its own
                both = type("RankError", (RankError, theirs), {"__module__": "multirank"})
                made: RankError = both(str(error), error.rank, error.multirank_failure)
                assert kind is not None
                for name, value in kind.attributes.items():
                    if name not in vars(made) and not name.startswith("_"):
                        setattr(made, name, value)
                if isinstance(made, SyntaxError):  # which is printed from this
                    made.msg = str(error)
                return made
    return error


def describe_exit(status: int) -> str:
    """`status` is an exit status, or minus a signal's number."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def timeout(ranks: Sequence[RankState], seconds: float) -> RankTimeout:
    def innocence(rank: RankState) -> tuple[bool, bool]:
        return not _was_stopped(rank), bool(waits.collective(rank.stack()))

    stuck = [rank for rank in ranks if rank.stuck]
    guilty = min(stuck, key=innocence)
    names = ", ".join(str(rank.name) for rank in stuck)
    text = f"timed out after {seconds:g} s; ranks still running: {names}"
    if not all(innocence(guilty)):
        text += f"; rank {guilty.name} is not waiting in a collective"
    for rank in ranks:
        text += (
            f"\n  rank {rank.name} {waits.describe(rank.stack()) if rank.stuck else 'had ended'}"
        )
    text += f"\n\n{stacks(ranks)}"
    failure = Failure.from_text(f"multirank.RankTimeout: {text}")
    return RankTimeout(text, guilty.name, failure)


def stacks(ranks: Sequence[RankState]) -> str:
    parts = []
    for rank in ranks:
        if not rank.stuck:
            parts.append(f"--- rank {rank.name} had ended ---")
            continue
        state = " (stopped by a signal)" if _was_stopped(rank) else ""
        parts.append(f"--- rank {rank.name}{state} ---\n{rank.stack() or 'It gave no stack.'}")
    return "\n\n".join(parts)


def unreadable_result(rank: RankState, error: Exception) -> RankError:
    text = f"rank {rank.name} returned a value that cannot be unpickled: {describe(error)}"
    return RankError(text, rank.name, Failure([text], broken=True))


def _was_stopped(rank: RankState) -> bool:
    return (dumped := rank.last(Dumped)) is not None and dumped.was_stopped
