"""One torchrun and its parents, as pytest sees them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multirank.errors import LaunchError
from multirank.launch import channel, environment, output, processes
from multirank.launch.channel import JobFolder, Message

SILENCE = 15.0
"""Seconds without a heartbeat after which another machine counts as gone."""

_BOOT = str(Path(__file__).with_name("boot.py"))
_DEAD_WORKER = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")


@dataclass(frozen=True)
class Cluster:
    prefix: tuple[str, ...]
    """A command, such as `srun -N2`, that runs the command after it once on each node."""
    nodes: int
    shared: Path


class Job:
    def __init__(
        self,
        width: int,
        variables: Mapping[str, str],
        *,
        preload: Sequence[str] = (),
        on_cuda: bool = False,
        cluster: Cluster | None = None,
    ) -> None:
        self.width = width
        self.variables = dict(variables)
        self.cluster = cluster
        self.calls = 0
        self.reports: dict[int, Message] = {}
        """Each parent's `ready` event."""
        self.usable = True
        self._heard: dict[int, float] = {}
        self._ended: int | None = None
        root = cluster.shared if cluster else None
        self.folder = JobFolder(Path(tempfile.mkdtemp(prefix="multirank-", dir=root)).absolute())
        self._readers = {rank: channel.Reader(self.folder.events(rank)) for rank in range(width)}
        self._guard_events = channel.Reader(self.folder.events("guard"))
        if cluster is None:
            for listener in ("pytest", *range(width)):
                os.mkfifo(self.folder.bell(listener), 0o600)
        self._bell = channel.listen(self.folder.bell("pytest"))
        self._write_spec(preload, on_cuda)
        inherited = environment.of_job(variables)
        if on_cuda and preload:
            # Lets an import ask whether CUDA is available without spoiling the fork.
            inherited.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        with self.folder.log.open("ab") as log:
            self._guard = subprocess.Popen(
                self._boot("guard:beside_pytest"),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=inherited,
                cwd=self.folder.path,
                start_new_session=True,  # Ctrl-C is for pytest, which then closes the job
            )

    def _boot(self, role: str) -> list[str]:
        return [sys.executable, _BOOT, role, str(self.folder.path)]

    def _write_spec(self, preload: Sequence[str], on_cuda: bool) -> None:
        nodes = self.cluster.nodes if self.cluster else 1
        torchrun = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nnodes={nodes}",
            f"--nproc-per-node={self.width // nodes}",
            # A rendezvous through a file opens no port, so none can clash or be reached.
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=multirank"),
            f"--rdzv-endpoint={self.folder.path / 'rendezvous'}",
            f"--log-dir={self.folder.path / 'torchrun'}",
            *("--max-restarts=0", "--monitor-interval=0.1"),
            *([] if self.cluster else ["--local-addr=127.0.0.1"]),
            *self._boot("parent:main")[1:],
        ]
        on_nodes = self.cluster and [*self.cluster.prefix, *self._boot("guard:on_node")]
        spec = {
            "pytest": os.getpid(),
            "command": on_nodes or torchrun,
            "torchrun": torchrun,
            "sys_path": [os.path.abspath(entry) for entry in sys.path],
            "preload": list(preload),
            "on_cuda": on_cuda,
            "on_nodes": self.cluster is not None,
        }
        self.folder.spec.write_text(json.dumps(spec))

    def wait_until_ready(self, seconds: float) -> None:
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        while len(self.reports) < self.width:
            if time.monotonic() > deadline:
                raise self.broken(
                    f"only {len(self.reports)} of {self.width} ranks had started after "
                    f"{seconds:g} s (--multirank-launch-timeout)"
                    + ("; is a node missing?" if self.cluster else "")
                )
            for rank, event in self.events():
                if event["event"] == "ready":
                    self.reports[rank] = event

    def order(self, order: str, nproc: int, **fields: Any) -> None:
        channel.append(self.folder.orders, {"order": order, "nproc": nproc, **fields})
        for rank in range(nproc):
            channel.ring(self.folder.bell(rank))

    def events(self, seconds: float = channel.TICK) -> Iterator[tuple[int, Message]]:
        """Waits a moment for news from ranks and parents; raises if there can be none."""
        __tracebackhide__ = True
        channel.wait(self._bell, min(seconds, channel.TICK))
        over = not self.is_running()
        news = [(rank, event) for rank, r in self._readers.items() for event in r.read()]
        now = time.monotonic()
        self._heard.update((rank, now) for rank, _ in news)
        yield from news
        if over and not news:
            raise self.broken(self._cause_of_death())
        if self.cluster and (gone := [r for r, at in self._heard.items() if now - at > SILENCE]):
            raise self.broken(f"the node of rank {min(gone)} has been silent for {SILENCE:g} s")

    def is_running(self) -> bool:
        for event in self._guard_events.read():
            self._ended = event["status"]
        return self._ended is None and self._guard.poll() is None

    def broken(self, cause: str) -> LaunchError:
        self.usable = False
        log = output.tail(self.folder.log, 40)
        return LaunchError(cause + (f"\n\nThe end of torchrun's output:\n{log}" if log else ""))

    def _cause_of_death(self) -> str:
        if dead := _DEAD_WORKER.search(output.read(self.folder.log)):
            rank = f"local rank {dead[2]} on a node" if self.cluster else f"rank {dead[2]}"
            return f"the parent of {rank} {processes.describe_exit(int(dead[1]))}"
        if self._ended is None:
            return f"the guard of torchrun {processes.describe_exit(self._guard.returncode)}"
        command = self.cluster.prefix[0] if self.cluster else "torchrun"
        return f"{command} {processes.describe_exit(self._ended)} before the call was over"

    def close(self) -> None:
        """Returns once every process of the job has ended and its folder is gone."""
        if self.usable and len(self.reports) == self.width:
            self._let_parents_tidy_up()
        self.usable = False
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(15)
        while self._bell:
            os.close(self._bell.pop())
        shutil.rmtree(self.folder.path, ignore_errors=True)

    def _let_parents_tidy_up(self) -> None:
        deadline = time.monotonic() + 2
        left = set(range(self.width))
        with contextlib.suppress(OSError, LaunchError):
            self.order("quit", self.width)
            while left and time.monotonic() < deadline:
                left -= {rank for rank, event in self.events() if event["event"] == "quit"}
