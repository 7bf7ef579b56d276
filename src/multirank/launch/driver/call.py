"""Runs one call on a job's parents, and follows it to its end."""

from __future__ import annotations

import contextlib
import math
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from multirank.base import output
from multirank.base.errors import LaunchError
from multirank.launch import channel, payload, protocol
from multirank.launch.driver import blame
from multirank.launch.driver.job import Job
from multirank.launch.driver.observer import Observer, Prompts, Tail
from multirank.launch.driver.ranks import RankState
from multirank.launch.protocol import STREAMS, CallFolder, CallSpec, Event, Exited, Started, Task

GRACE = 5.0
"""Seconds for a step that should be instant: a report, a stack dump, exit handlers, a kill."""


class Follower(Protocol):
    """Reads, on the driver's side, what a task's `Watch` leaves in the call's folder."""

    def begin(self, folder: CallFolder) -> None: ...

    def has_seen_enough(self) -> bool:
        """Is asked several times a second. If so, the ranks are stopped where they are."""

    def end(self) -> None:
        """The ranks have been stopped, and the folder is still there."""


@dataclass(frozen=True)
class Request:
    nproc: int
    timeout: float
    task: Task = field(default_factory=Task)
    payload: bytes = b""
    logs: Path | None = None
    observer: Observer | None = None
    follower: Follower | None = None


@dataclass
class Outcome:
    values: list[Any] = field(default_factory=list)
    error: BaseException | None = None
    printed: list[tuple[int, str, str]] = field(default_factory=list)
    """Rank, stream and text."""
    standins: set[str] = field(default_factory=set)
    began: bool = False
    """Whether the test's code may have run."""
    tidy: bool = False
    """Whether every rank was seen to end with no process of its own still at work."""
    died_in_gloo: bool = False


class Call:
    def __init__(self, job: Job, request: Request, spec: CallSpec, launch_timeout: float) -> None:
        job.calls += 1
        self.outcome = Outcome()
        self.examinable: RankState | None = None
        """The rank that failed, where the ranks are kept for a debugger until `close`."""
        self._job = job
        self._number = job.calls
        self._folder = job.folder.call(job.calls)
        self._request = request
        self._spec = spec
        self._launch_timeout = launch_timeout
        task, observer = request.task, request.observer
        names = [task.simulated.rank] if task.simulated else range(request.nproc)
        self._ranks = [
            RankState(index, self._folder, name, task.is_plain_script)
            for index, name in enumerate(names)
        ]
        self._prompts = Prompts(self._folder, observer)
        self._tails = {
            (rank.name, stream): Tail(self._folder.of(rank.index, stream))
            for rank in (self._ranks if observer and observer.is_live else ())
            for stream in STREAMS
        }

    def run(self) -> Outcome:
        __tracebackhide__ = True
        outcome = self.outcome
        self._folder.path.mkdir()
        try:
            with _reserved_port() as port:
                self._start(port)
                outcome.error = self._follow()
                if self.examinable is None:
                    self._stop()
        except LaunchError as error:
            outcome.error = error.with_traceback(None)
        except BaseException:  # Ctrl-C, or another plugin's timeout
            self._job.usable = False
            raise
        if self._request.follower:
            self._request.follower.end()
        elif outcome.error is None:
            self._collect_values()
        self._collect_output()
        outcome.began = any(rank.saw(Started) for rank in self._ranks)
        exits = [rank.last(Exited) for rank in self._ranks]
        outcome.tidy = all(exited and not exited.left_processes for exited in exits)
        if self.examinable is None:
            self.close()
        return outcome

    def examine(self) -> bool:
        """Opens the debugger on the rank that failed. Returns whether the user quit it."""
        rank = self.examinable
        assert rank is not None
        channel.append(self._folder.of(rank.index, "replies"), protocol.Examine())
        self._until(lambda: rank.saw(protocol.Examined, Exited), math.inf, debuggable=True)
        return (examined := rank.last(protocol.Examined)) is not None and examined.quit

    def stacks(self) -> str:
        """Where the ranks are now. It leaves them running, and may be called from any thread."""
        running = self._order_stacks()
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline and not all(rank.stack() for rank in running):
            time.sleep(0.02)
        time.sleep(0.1)  # a dump is written line by line
        return blame.stacks(self._ranks)

    def close(self) -> None:
        if self.examinable is not None:
            self.examinable = None
            self._stop()
        shutil.rmtree(self._folder.path, ignore_errors=True)

    def _start(self, port: int) -> None:
        request = self._request
        channel.append(self._folder.spec, msgspec.structs.replace(self._spec, port=port))
        self._folder.payload.write_bytes(request.payload)
        if request.follower:
            request.follower.begin(self._folder)
        self._job.order(protocol.Start(request.nproc, self._number, request.logs is not None))

    def _follow(self) -> BaseException | None:
        """Returns what the test should raise, if anything."""
        __tracebackhide__ = True
        ranks, timeout = self._ranks, self._request.timeout

        def is_trouble() -> bool:
            return any(rank.is_in_trouble for rank in ranks)

        def all_started() -> bool:
            return is_trouble() or all(rank.saw(Started) for rank in ranks)

        def all_over() -> bool:
            return all(rank.is_over for rank in ranks)

        def is_done() -> bool:
            follower = self._request.follower
            return is_trouble() or all_over() or bool(follower and follower.has_seen_enough())

        if not self._until(all_started, self._launch_timeout):
            self._wait_for_stacks()
            raise LaunchError(
                f"the ranks were not ready after {self._launch_timeout:g} s "
                f"(--multirank-launch-timeout)\n\n{blame.stacks(ranks)}"
            )
        if not self._until(is_done, timeout, debuggable=True):
            self._wait_for_stacks()
            return blame.timeout(ranks, timeout)
        if not is_trouble():
            ended = [rank for rank in ranks if rank.is_over]
            self._until(lambda: all(r.saw(protocol.Finished, Exited) for r in ended), GRACE)
            return None
        self._until(lambda: all_over() or blame.is_settled(ranks), GRACE)
        culprit = blame.culprit(ranks)
        is_over_gloo = self._spec.backend in ("gloo", "staged")
        self.outcome.died_in_gloo = is_over_gloo and blame.died_in_a_collective(culprit)
        if (
            self._spec.forwarding
            and self._spec.forwarding.post_mortem
            and culprit.saw(protocol.Failed)
        ):
            self.examinable = culprit
        return blame.error_of(culprit)

    def _until(
        self, condition: Callable[[], bool], seconds: float, *, debuggable: bool = False
    ) -> bool:
        """Each line that is typed to a debugger starts the time anew."""
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        while not condition():
            left = deadline - time.monotonic()
            for index, envelope in self._job.events(left):
                if envelope.call == self._number and index < len(self._ranks):
                    self._take(self._ranks[index], envelope.event)
            self._echo()
            if debuggable and self._prompts.serve():
                deadline = time.monotonic() + seconds
            elif left <= 0:
                return condition()
        return True

    def _take(self, rank: RankState, event: Event) -> None:
        match event:
            case protocol.StandIn(name):
                self.outcome.standins.add(name)
            case protocol.Prompt():
                self._prompts.add(rank.index, event)
            case protocol.Warned() | protocol.ThreadFailed() | protocol.Logged():
                if self._request.observer:
                    self._request.observer.heard(rank.name, event)
            case _:
                rank.events[type(event)] = event

    def _echo(self, *, last: bool = False) -> None:
        if observer := self._request.observer:
            for (rank, stream), tail in self._tails.items():
                for line in tail.lines(last=last):
                    observer.printed(rank, stream, line)

    def _order_stacks(self) -> list[RankState]:
        running = [rank for rank in self._ranks if not rank.is_over]
        for rank in self._ranks:
            rank.stuck = rank in running
        self._job.order(protocol.Dump(len(self._ranks)))
        return running

    def _wait_for_stacks(self) -> None:
        running = self._order_stacks()
        self._until(lambda: all(r.saw(protocol.Dumped) and r.stack() for r in running), GRACE)
        time.sleep(0.1)  # a dump is written line by line

    def _stop(self) -> None:
        # The outcome is known by now, and a launcher that breaks this late must not change it.
        with contextlib.suppress(LaunchError):
            self._job.order(protocol.Stop(len(self._ranks)))
            if not self._until(lambda: all(r.saw(Exited) for r in self._ranks), 3 * GRACE):
                self._job.usable = False

    def _collect_values(self) -> None:
        outcome = self.outcome
        for rank in self._ranks:
            if self._request.task.is_plain_script:
                outcome.values.append(output.read(self._folder.of(rank.index, "stdout")))
                continue
            try:
                outcome.values.append(payload.load(self._folder.of(rank.index, "result")))
            except Exception as error:
                outcome.error = blame.unreadable_result(rank, error)
                return

    def _collect_output(self) -> None:
        self._echo(last=True)
        logs = self._request.logs
        for rank in self._ranks:
            for stream in STREAMS:
                path = self._folder.of(rank.index, stream)
                if text := output.read(path):
                    self.outcome.printed.append((rank.name, stream, text))
                if logs is not None and path.exists():
                    logs.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, logs / f"rank{rank.name}.{stream}")


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """A port that the system gives to no one else meanwhile, but that a rank can listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
