"""A process for each rank, which forks that rank anew for every call."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from multirank.base import output
from multirank.launch import channel, protocol
from multirank.launch.protocol import Event, JobFolder, JobSpec, Order
from multirank.launch.worker import frames, importer, preload, processes, rank

HEARTBEAT = 1.0


def main(path: Path) -> None:
    folder = JobFolder(path)
    spec = channel.load(folder.spec, JobSpec)
    processes.adopt_orphans()
    sys.path[:] = spec.sys_path
    preloaded, own_rank = preload.load(spec.preload), os.environ["RANK"]
    if spec.preload:
        importer.become_a_parent(folder)
    if os.environ["RANK"] != own_rank:
        atexit._clear()  # what the imports left is for their first parent to remove
    Parent(folder, spec, preloaded).serve()


class Parent:
    def __init__(self, folder: JobFolder, spec: JobSpec, preloaded: preload.Preloaded) -> None:
        self._folder = folder
        self._spec = spec
        self._preloaded = preloaded
        self._index = int(os.environ["RANK"])
        self._call = 0
        self._child: int | None = None
        self._trim_output = True
        self._wake_on = channel.listen(folder.wakeup_pipe(self._index))
        readable, self._signalled = os.pipe()
        for descriptor in (readable, self._signalled):
            os.set_blocking(descriptor, False)
        self._wake_on.append(readable)

    def serve(self) -> None:
        signal.set_wakeup_fd(self._signalled, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        starter = os.getppid()
        orders = channel.Reader[Order](self._folder.orders, Order)
        self._tell(self._preloaded.ready)
        beat = time.monotonic()
        try:
            while os.getppid() == starter and self._folder.spec.exists():
                self._reap(os.WNOHANG)
                for order in orders.read():
                    if isinstance(order, protocol.Quit):
                        return
                    if self._index < order.nproc:
                        self._obey(order)
                if time.monotonic() - beat > HEARTBEAT:
                    beat = time.monotonic()
                    self._beat()
                channel.wait(self._wake_on)
        finally:
            processes.kill_descendants()
            preload.clean_up()
            with contextlib.suppress(FileNotFoundError):
                self._tell(protocol.Gone())

    def _tell(self, event: Event) -> None:
        channel.tell(self._folder, self._index, event, self._call)

    def _obey(self, order: Order) -> None:
        match order:
            case protocol.Start():
                self._start(order)
            case protocol.Dump():
                self._dump()
            case protocol.Stop() if self._child is not None:
                os.kill(self._child, signal.SIGKILL)
                self._reap(0)

    def _beat(self) -> None:
        if self._spec.on_nodes:
            self._tell(protocol.Alive())
        if self._child is not None and self._trim_output:
            for stream in protocol.STREAMS:
                output.free_middle(self._folder.call(self._call).of(self._index, stream))

    def _start(self, order: protocol.Start) -> None:
        self._call = order.call
        self._trim_output = not order.keep_output
        self._child = os.fork()
        if self._child == 0:
            try:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for descriptor in (*self._wake_on, self._signalled):
                    os.close(descriptor)
                fresh = rank.Rank(self._folder, self._call, self._index)
                frames.call_with_room(lambda: fresh.run(self._preloaded.variables))
            finally:
                os._exit(1)

    def _dump(self) -> None:
        stopped = False
        if self._child is not None:
            stopped = psutil.Process(self._child).status() == psutil.STATUS_STOPPED
            processes.signal_main_thread(self._child, rank.DUMP_SIGNAL)
            if stopped:
                time.sleep(0.3)  # the others first: once it runs again, it may set them free
                os.kill(self._child, signal.SIGCONT)
        self._tell(protocol.Dumped(stopped))

    def _reap(self, flags: int) -> None:
        if self._child is None:
            return
        pid, status = os.waitpid(self._child, flags)
        if pid == 0:
            return
        self._child = None
        when = time.time()
        if sys.platform != "linux":  # orphans are not adopted there, so go by the rank's group
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        left_processes = processes.kill_descendants()
        self._tell(protocol.Exited(os.waitstatus_to_exitcode(status), when, left_processes))
