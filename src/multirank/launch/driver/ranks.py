"""What the driver knows of one rank of a call."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from multirank.base import output
from multirank.launch.protocol import (
    CallFolder,
    Exited,
    Failed,
    Failing,
    GaveUp,
    Message,
    Returned,
    Started,
)

M = TypeVar("M", bound=Message)

# How gloo, NCCL and the stores say that the rank at the other end has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Socket (unexpectedly )?closed"
    r"|remote process exited|ncclRemoteError|Connection was likely closed|DistNetworkError"
)
_HARNESS_FRAME = re.compile(r'^ *File "[^"]*/multirank/launch/worker/\w+\.py".*\n?', re.MULTILINE)


@dataclass
class RankState:
    index: int
    folder: CallFolder
    name: int
    """The rank that the test knows it as, which in a simulation is not `index`."""
    may_exit: bool
    """Whether exiting with status 0 is a good end, as it is for a script."""
    events: dict[type, Any] = field(default_factory=dict)
    """The last of each kind."""
    stuck: bool = False
    """Whether it was still running when time ran out."""

    def last(self, kind: type[M]) -> M | None:
        return self.events.get(kind)

    def saw(self, *kinds: type[Message]) -> bool:
        return any(kind in self.events for kind in kinds)

    @property
    def is_over(self) -> bool:
        return self.saw(Returned, Failed, GaveUp, Exited)

    @property
    def is_in_trouble(self) -> bool:
        if self.saw(Failing, GaveUp):
            return True
        if self.saw(Returned) or (exited := self.last(Exited)) is None:
            return False
        return not (self.may_exit and self.saw(Started) and exited.status == 0)

    @property
    def since(self) -> float:
        """When its trouble began."""
        first = self.last(Failing) or self.last(GaveUp) or self.last(Exited)
        assert first is not None
        return first.time

    @property
    def is_bystander(self) -> bool:
        if failed := self.last(Failed):
            return any(map(_LOST_PEER.search, failed.failure.errors))
        return self.saw(Exited) and bool(_LOST_PEER.search(self.stderr()))

    def stderr(self) -> str:
        return output.tail(self.folder.of(self.index, "stderr"))

    def stack(self) -> str:
        dump = output.read(self.folder.of(self.index, "stack"))
        return _HARNESS_FRAME.sub("", dump.partition("\nExtension modules:")[0]).strip()
