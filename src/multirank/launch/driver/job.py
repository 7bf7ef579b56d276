"""One torchrun and its parents, as the driver sees them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from multirank import suite
from multirank.base import output
from multirank.base.errors import LaunchError
from multirank.launch import channel, protocol
from multirank.launch.driver.blame import describe_exit
from multirank.launch.driver.variables import differences, of_job
from multirank.launch.options import Cluster
from multirank.launch.protocol import Envelope, JobFolder, JobSpec, Order, Preload

SILENCE = 15.0
"""Seconds without a heartbeat after which another machine counts as gone."""

_BOOT = str(suite.PACKAGE / "launch" / "worker" / "boot.py")
_DEAD_WORKER = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")


class Job:
    def __init__(
        self,
        nproc: int,
        variables: Mapping[str, str],
        *,
        preload: Preload | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._nodes = cluster.nodes if cluster else 1
        self.width = -(-nproc // self._nodes) * self._nodes
        """How many parents it has. torchrun starts the same number on each node."""
        self.variables = dict(variables)
        self.cluster = cluster
        self.calls = 0
        self.ready: dict[int, protocol.Ready] = {}
        self.usable = True
        self._heard: dict[int, float] = {}
        self._ended: int | None = None
        self._death = ""
        try:
            self._start(preload)
        except OSError as error:
            raise LaunchError(f"torchrun could not be started: {error}") from None
        self._readers = [
            channel.Reader[Envelope](self.folder.events(r), Envelope) for r in range(self.width)
        ]
        self._guards_events = channel.Reader[Envelope](self.folder.events("guard"), Envelope)

    def _start(self, preload: Preload | None) -> None:
        root = self.cluster.shared if self.cluster else None
        self.folder = JobFolder(Path(tempfile.mkdtemp(prefix="multirank-", dir=root)).absolute())
        inherited = of_job(self.variables)
        if preload and preload.on_cuda:
            # Lets an import ask whether CUDA is available without spoiling the fork.
            inherited.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        with contextlib.ExitStack() as unless_it_starts:
            unless_it_starts.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            if self.cluster is None:
                for listener in ("driver", *range(self.width)):
                    os.mkfifo(self.folder.wakeup_pipe(listener), 0o600)
            self._wakeup = channel.listen(self.folder.wakeup_pipe("driver"))
            unless_it_starts.callback(self._close_bell)
            channel.append(self.folder.spec, self._spec(preload))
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
            unless_it_starts.pop_all()

    def _boot(self, role: str) -> list[str]:
        return [sys.executable, _BOOT, role, str(self.folder.path)]

    def _spec(self, preload: Preload | None) -> JobSpec:
        torchrun = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nnodes={self._nodes}",
            f"--nproc-per-node={self.width // self._nodes}",
            # A rendezvous through a file opens no port, so none can clash or be reached.
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=multirank"),
            f"--rdzv-endpoint={self.folder.path / 'rendezvous'}",
            f"--log-dir={self.folder.path / 'torchrun'}",
            *("--max-restarts=0", "--monitor-interval=0.1"),
            *([] if self.cluster else ["--local-addr=127.0.0.1"]),
            *self._boot("parent:main")[1:],
        ]
        on_nodes = self.cluster and [*self.cluster.prefix, *self._boot("guard:on_node")]
        return JobSpec(
            driver_pid=os.getpid(),
            command=on_nodes or torchrun,
            torchrun=torchrun,
            sys_path=[os.path.abspath(entry) for entry in sys.path],
            on_nodes=self.cluster is not None,
            preload=preload,
        )

    def wait_until_ready(self, seconds: float) -> None:
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        while len(self.ready) < self.width:
            if time.monotonic() > deadline:
                raise self.broken(
                    f"only {len(self.ready)} of {self.width} ranks had started after "
                    f"{seconds:g} s (--multirank-launch-timeout)"
                    + ("; is a node missing?" if self.cluster else "")
                )
            for rank, envelope in self.events():
                if isinstance(envelope.event, protocol.Ready):
                    self.ready[rank] = envelope.event

    def widen(self, nproc: int) -> bool:
        """Whether this warm job can serve so many ranks. Its importers fork the parents it lacks,
        unless an import has looked at which rank it is on."""
        if nproc > self.width and set(self.ready[0].read) & set(protocol.OF_ONE_RANK):
            return False
        for rank in range(self.width, nproc):
            os.mkfifo(self.folder.wakeup_pipe(rank), 0o600)
            self._readers.append(channel.Reader[Envelope](self.folder.events(rank), Envelope))
            self.ready[rank] = self.ready[0]
        self.width = max(self.width, nproc)
        return True

    def order(self, order: Order) -> None:
        channel.append(self.folder.orders, order)
        for rank in range(order.nproc):
            channel.wake(self.folder.wakeup_pipe(rank))

    def events(self, seconds: float = channel.TICK) -> Iterator[tuple[int, Envelope]]:
        """Waits a moment for events from ranks and parents; raises if there can be none."""
        __tracebackhide__ = True
        channel.wait(self._wakeup, min(seconds, channel.TICK))
        over = not self.is_running()
        found = [(rank, envelope) for rank, r in enumerate(self._readers) for envelope in r.read()]
        now = time.monotonic()
        self._heard.update((rank, now) for rank, _ in found)
        for rank, envelope in found:
            if isinstance(envelope.event, protocol.Died):
                self._death = f"the parent of rank {rank} {describe_exit(envelope.event.status)}"
        yield from found
        if over and not found:
            raise self.broken(self._death or self._cause_of_death())
        if self.cluster and (gone := [r for r, at in self._heard.items() if now - at > SILENCE]):
            raise self.broken(f"the node of rank {min(gone)} has been silent for {SILENCE:g} s")

    def is_running(self) -> bool:
        for envelope in self._guards_events.read():
            if isinstance(envelope.event, protocol.Ended):
                self._ended = envelope.event.status
        return self._ended is None and self._guard.poll() is None

    def broken(self, cause: str) -> LaunchError:
        self.usable = False
        log = output.tail(self.folder.log, 40)
        return LaunchError(cause + (f"\n\nThe end of torchrun's output:\n{log}" if log else ""))

    def _cause_of_death(self) -> str:
        if dead := _DEAD_WORKER.search(output.read(self.folder.log)):
            rank = f"local rank {dead[2]} on a node" if self.cluster else f"rank {dead[2]}"
            return f"the parent of {rank} {describe_exit(int(dead[1]))}"
        if self._ended is None:
            return f"the guard of torchrun {describe_exit(self._guard.returncode)}"
        command = self.cluster.prefix[0] if self.cluster else "torchrun"
        return f"{command} {describe_exit(self._ended)} before the call was over"

    def close(self) -> None:
        """Returns once every process of the job has ended and its folder is gone."""
        if self.usable and len(self.ready) == self.width:
            self._let_parents_tidy_up()
        self.usable = False
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(15)
        self._close_bell()
        shutil.rmtree(self.folder.path, ignore_errors=True)

    def _close_bell(self) -> None:
        while self._wakeup:
            os.close(self._wakeup.pop())

    def _let_parents_tidy_up(self) -> None:
        deadline = time.monotonic() + 2
        left = set(range(self.width))
        with contextlib.suppress(OSError, LaunchError):
            self.order(protocol.Quit(self.width))
            while left and time.monotonic() < deadline:
                left -= {
                    r for r, envelope in self.events() if isinstance(envelope.event, protocol.Gone)
                }


SIZE = 2
"""One for the usual environment, and one for a test that changes a variable read at import."""


class Pool:
    """The warm jobs that a pytest process keeps between calls."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    def take(self, nproc: int, variables: Mapping[str, str]) -> Job | None:
        """A job whose forks can serve this call. If there is none, makes room for one."""
        for job in list(self._jobs):
            suits = not differences(job.variables, variables, set(job.ready[0].read))
            if suits or not job.is_running():
                self._jobs.remove(job)
                if suits and job.is_running() and job.widen(nproc):
                    return job
                job.close()
        while len(self._jobs) >= SIZE:
            self._jobs.pop(0).close()
        return None

    def put(self, job: Job) -> None:
        if job.usable:
            self._jobs.append(job)
        else:
            job.close()

    def close(self) -> None:
        while self._jobs:
            self._jobs.pop().close()
