"""Decides which rank a failed call is about, and words the one error that the test sees."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import pytest

from multirank.errors import RankError, RankTimeout
from multirank.failure import Failure, describe
from multirank.launch import output, processes
from multirank.launch.channel import CallFolder, Message

# How gloo, NCCL and the stores say that the rank at the other end has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Socket (unexpectedly )?closed"
    r"|remote process exited|ncclRemoteError|Connection was likely closed|DistNetworkError"
)
_WAITING_FOR_PEERS = re.compile(r"torch/(distributed|cuda)/")
_HARNESS_FRAME = re.compile(r'^ *File "[^"]*/multirank/launch/\w+\.py".*\n?', re.MULTILINE)


@dataclass
class RankState:
    index: int
    folder: CallFolder
    name: int
    """The rank that the test knows it as, which in a simulation is not `index`."""
    events: dict[str, Message] = field(default_factory=dict)
    stuck: bool = False
    """Whether it was still running when time ran out."""

    def saw(self, event: str) -> bool:
        return event in self.events

    @property
    def is_over(self) -> bool:
        return any(map(self.saw, ("returned", "failed", "gave_up", "exited")))

    def is_in_trouble(self, is_script: bool) -> bool:
        if self.saw("failing") or self.saw("gave_up"):
            return True
        if self.saw("returned") or not self.saw("exited"):
            return False
        return not (is_script and self.saw("started") and self.events["exited"]["status"] == 0)

    @property
    def since(self) -> float:
        first = next(filter(self.saw, ("failing", "gave_up", "exited")))
        return float(self.events[first]["time"])

    @functools.cached_property
    def report(self) -> Message:
        return dict(json.loads(self.folder.of(self.index, "failure").read_text()))

    @property
    def is_bystander(self) -> bool:
        if self.saw("failed"):
            return any(map(_LOST_PEER.search, self.report["failure"]["errors"]))
        return self.saw("exited") and bool(_LOST_PEER.search(self.stderr()))

    def stderr(self) -> str:
        return output.tail(self.folder.of(self.index, "stderr"))

    def stack(self) -> str:
        dump = output.read(self.folder.of(self.index, "stack"))
        return _HARNESS_FRAME.sub("", dump.partition("\nExtension modules:")[0]).strip()


def is_settled(ranks: Sequence[RankState], is_script: bool) -> bool:
    """Whether waiting longer could not change who is blamed. A skip settles nothing."""
    troubled = [rank for rank in ranks if rank.is_in_trouble(is_script)]
    return all(rank.is_over for rank in troubled) and not all(
        rank.is_bystander or rank.saw("gave_up") for rank in troubled
    )


def first_failure(ranks: Sequence[RankState], is_script: bool) -> BaseException:
    troubled = [rank for rank in ranks if rank.is_in_trouble(is_script)]
    # A skip on one rank never hides a real failure on another.
    rank = min(troubled, key=lambda r: (r.is_bystander, r.saw("gave_up"), r.since))
    if rank.saw("gave_up"):
        event = rank.events["gave_up"]
        outcome: BaseException = getattr(pytest, event["outcome"]).Exception(event["reason"])
        return outcome
    if rank.saw("failed"):
        report = rank.report
        headline = (report["error"].strip().splitlines() or [""])[0][:300]
        text = f"rank {rank.name} {report['stage']}: {headline}\n\n{report['traceback'].rstrip()}"
        return RankError(output.shorten(text), rank.name, Failure(**report["failure"]))
    if rank.saw("exited"):
        text = f"rank {rank.name} {processes.describe_exit(rank.events['exited']['status'])}"
        text += "" if is_script else " before it returned"
    else:
        text = f"rank {rank.name} raised an exception, and hung while describing it"
    if stack := rank.stack():
        text += f"\n\n{stack}"
    if stderr := rank.stderr():
        text += f"\n\nThe end of its stderr:\n{stderr}"
    return RankError(text, rank.name, Failure.from_text(text, broken=not rank.saw("started")))


def timeout(ranks: Sequence[RankState], seconds: float) -> RankTimeout:
    def innocence(rank: RankState) -> tuple[bool, bool]:
        return not _was_stopped(rank), bool(_WAITING_FOR_PEERS.search(_top_frame(rank)))

    stuck = [rank for rank in ranks if rank.stuck]
    culprit = min(stuck, key=innocence)
    names = ", ".join(str(rank.name) for rank in stuck)
    text = f"timed out after {seconds:g} s; ranks still running: {names}"
    if not all(innocence(culprit)):
        text += f"; rank {culprit.name} is not waiting in a collective"
    text += f"\n\n{stacks(ranks)}"
    failure = Failure.from_text(f"multirank.RankTimeout: {text}")
    return RankTimeout(text, culprit.name, failure)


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
    return bool(rank.events.get("dumped", {}).get("stopped"))


def _top_frame(rank: RankState) -> str:
    """The main thread's innermost frame. faulthandler lists that thread last."""
    main_thread = rank.stack().rpartition("(most recent call first):\n")[2]
    return main_thread.partition("\n")[0]
