"""Runs one call on a job's parents, and follows it to its end."""

from __future__ import annotations

import contextlib
import json
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from multirank.errors import LaunchError
from multirank.launch import blame, output, payload
from multirank.launch.blame import RankState
from multirank.launch.channel import Message
from multirank.launch.job import Job

GRACE = 5.0
"""Seconds for a step that should be instant: a report, a stack dump, exit handlers, a kill."""


@dataclass(frozen=True)
class Request:
    nproc: int
    timeout: float
    payload: bytes = b""
    spec: Message = field(default_factory=dict)
    """What the ranks need besides: the script, the test modules, the simulated job."""
    logs: Path | None = None


@dataclass
class Outcome:
    values: list[Any] = field(default_factory=list)
    error: BaseException | None = None
    printed: list[tuple[int, str, str]] = field(default_factory=list)
    """Rank, stream and text."""
    began: bool = False
    """Whether the test's code may have run."""
    tidy: bool = False
    """Whether every rank was seen to end with no process of its own still at work."""


class Call:
    def __init__(self, job: Job, request: Request, launch_timeout: float) -> None:
        job.calls += 1
        self._job = job
        self._number = job.calls
        self._folder = job.folder.call(job.calls)
        self._request = request
        self._launch_timeout = launch_timeout
        self._ranks = [
            RankState(rank, self._folder, request.spec.get("simulated_rank", rank))
            for rank in range(request.nproc)
        ]

    def run(self, spec: Message) -> Outcome:
        __tracebackhide__ = True
        outcome = Outcome()
        self._folder.path.mkdir()
        try:
            with _reserved_port() as port:
                self._start(spec, port)
                outcome.error = self._follow()
                self._stop()
        except LaunchError as error:
            outcome.error = error.with_traceback(None)
        except BaseException:  # Ctrl-C, or another plugin's timeout
            self._job.usable = False
            raise
        if outcome.error is None:
            self._collect_values(outcome)
        self._collect_output(outcome)
        outcome.began = any(rank.saw("started") for rank in self._ranks)
        outcome.tidy = all(
            rank.saw("exited") and not rank.events["exited"]["left_processes"]
            for rank in self._ranks
        )
        shutil.rmtree(self._folder.path, ignore_errors=True)
        return outcome

    def _start(self, spec: Message, port: int) -> None:
        request = self._request
        if self._job.cluster is None:
            # The parents may be more than the ranks, and their torchrun's port is long stale.
            sizes = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE")
            own = dict.fromkeys(sizes, str(request.nproc))
            own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            spec = spec | {"env": own | spec["env"]}
        patience = request.timeout + self._launch_timeout + 60
        self._folder.spec.write_text(json.dumps(spec | request.spec | {"patience": patience}))
        self._folder.payload.write_bytes(request.payload)
        keep = request.logs is not None
        self._job.order("start", request.nproc, call=self._number, keep_output=keep)

    def _follow(self) -> BaseException | None:
        """Returns what the test should raise, if anything."""
        __tracebackhide__ = True
        ranks, is_script = self._ranks, "script" in self._request.spec

        def is_trouble() -> bool:
            return any(rank.is_in_trouble(is_script) for rank in ranks)

        def all_started() -> bool:
            return is_trouble() or all(rank.saw("started") for rank in ranks)

        def all_over() -> bool:
            return all(rank.is_over for rank in ranks)

        if not self._until(all_started, self._launch_timeout):
            self._dump_stacks()
            raise LaunchError(
                f"the ranks were not ready after {self._launch_timeout:g} s "
                f"(--multirank-launch-timeout)\n\n{blame.stacks(ranks)}"
            )
        if not self._until(lambda: is_trouble() or all_over(), self._request.timeout):
            self._dump_stacks()
            return blame.timeout(ranks, self._request.timeout)
        if not is_trouble():
            self._until(lambda: all(r.saw("finished") or r.saw("exited") for r in ranks), GRACE)
            return None
        self._until(lambda: all_over() or blame.is_settled(ranks, is_script), GRACE)
        return blame.first_failure(ranks, is_script)

    def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        while not condition():
            left = deadline - time.monotonic()
            for rank, event in self._job.events(left):
                if event["call"] == self._number and rank < len(self._ranks):
                    self._ranks[rank].events[event["event"]] = event
            if left <= 0:
                return condition()
        return True

    def _dump_stacks(self) -> None:
        running = [rank for rank in self._ranks if not rank.is_over]
        for rank in running:
            rank.stuck = True
        self._job.order("dump", len(self._ranks))
        self._until(lambda: all(r.saw("dumped") and r.stack() for r in running), GRACE)
        time.sleep(0.1)  # a dump is written line by line

    def _stop(self) -> None:
        # The outcome is known by now, and a launcher that breaks this late must not change it.
        with contextlib.suppress(LaunchError):
            self._job.order("stop", len(self._ranks))
            if not self._until(lambda: all(r.saw("exited") for r in self._ranks), 3 * GRACE):
                self._job.usable = False

    def _collect_values(self, outcome: Outcome) -> None:
        for rank in self._ranks:
            if "script" in self._request.spec:
                outcome.values.append(output.read(self._folder.of(rank.index, "stdout")))
                continue
            try:
                outcome.values.append(payload.load(self._folder.of(rank.index, "result")))
            except Exception as error:
                outcome.error = blame.unreadable_result(rank, error)
                return

    def _collect_output(self, outcome: Outcome) -> None:
        logs = self._request.logs
        for rank in self._ranks:
            for stream in output.STREAMS:
                path = self._folder.of(rank.index, stream)
                if text := output.read(path):
                    outcome.printed.append((rank.name, stream, text))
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
