"""A rank: a fresh fork that takes on the caller's surroundings, runs one call and reports."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import os
import pkgutil
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Mapping
from typing import NoReturn

from multirank.base import current, output
from multirank.base.failure import Failure, describe
from multirank.launch import channel, payload, protocol
from multirank.launch.protocol import CallSpec, Event, JobFolder
from multirank.launch.worker import group, imports, surroundings
from multirank.launch.worker.debugger import Terminal
from multirank.launch.worker.forwarding import Forwarder, Measurer
from multirank.standins import active

DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)


class Rank:
    def __init__(self, job: JobFolder, call: int, index: int) -> None:
        self._job = job
        self._number = call
        self._folder = job.call(call)
        self._index = index
        self._pid = os.getpid()
        self._spec = channel.load(self._folder.spec, CallSpec)
        self._terminal = Terminal(self._folder.of(index, "replies"), self._tell)
        self._measurer = Measurer()

    def run(self, set_by_imports: Mapping[str, str]) -> None:
        """Never returns: a rank that has reported waits to be killed.

        Had it exited, it would break the collectives of the others, and they would look guilty.
        """
        stage: str | None = "could not start"
        forwarding = self._spec.forwarding
        try:
            self._move_in(set_by_imports)
            if forwarding and forwarding.coverage:
                self._measurer.start(forwarding.coverage)
            body = self._load()
            if forwarding:
                Forwarder(self._tell, forwarding.log_levels).install()
                self._terminal.serve_breakpoints()
            self._tell(protocol.Started())
            stage = None
            result = body()
        except BaseException as error:
            self._fail(error, stage)
        self._return(result)

    def _move_in(self, set_by_imports: Mapping[str, str]) -> None:
        os.setsid()
        surroundings.print_to(self._folder, self._index)
        stack = surroundings.open_for_append(self._folder.of(self._index, "stack"))
        faulthandler.enable(stack)
        faulthandler.register(DUMP_SIGNAL, stack)
        if (watch := self._spec.task.watch) and watch.scratch:
            from multirank.launch.worker import scratch

            self._spec = scratch.enter(watch.scratch, self._spec, self._folder)
        surroundings.enter(self._spec, set_by_imports)
        current.enter(group.device_name(self._spec))
        active.LISTENERS.append(lambda name: self._tell(protocol.StandIn(name)))

    def _load(self) -> Callable[[], object]:
        spec, task = self._spec, self._spec.task
        imports.install(task.modules, self._job.path)
        group.prepare(spec)
        if spec.exact:
            from multirank.standins import numerics

            numerics.pin()
        load: Callable[[], Callable[[], object]]
        if task.script:
            load = functools.partial(imports.load_script, task.script)
        else:
            load = functools.partial(payload.load, self._folder.payload)
        body = self._watched(load, task.watch) if task.watch else load()
        if not task.script:
            group.join(spec, self._folder.store)
        return body

    def _watched(
        self, load: Callable[[], Callable[[], object]], watch: protocol.Watch
    ) -> Callable[[], object]:
        """Loads once the watch is set, so that what it imports from torch is watched too."""
        follow = pkgutil.resolve_name(watch.function)
        return functools.partial(follow, lambda: load()(), self._folder, self._end)

    def _end(self, outcome: object) -> NoReturn:
        """Ends the call here, with no unwinding: as if it had returned this, or raised it."""
        if isinstance(outcome, BaseException):
            self._fail(outcome, None)
        self._return(outcome)

    def _return(self, result: object) -> NoReturn:
        self._leave_if_forked()
        if not self._spec.task.is_plain_script:
            try:
                payload.save_result(result, self._folder.of(self._index, "result"))
            except BaseException as error:
                self._fail(error, "returned a value that cannot be pickled")
        self._flush()
        self._tell(protocol.Returned())
        atexit._run_exitfuncs()
        self._flush()
        self._tell(protocol.Finished())
        _wait_to_be_killed()

    def _fail(self, error: BaseException, stage: str | None) -> NoReturn:
        self._leave_if_forked(error)
        when = time.time()
        if how := _way_of_giving_up(error):
            self._flush()
            self._tell(protocol.GaveUp(how, str(error), when))
            _wait_to_be_killed()
        self._tell(protocol.Failing(when))
        report = _report(error, stage)
        self._flush()
        self._tell(report)
        if self._spec.forwarding and self._spec.forwarding.post_mortem:
            self._terminal.offer_post_mortem(_own(error))
        _wait_to_be_killed()

    def _tell(self, event: Event) -> None:
        channel.tell(self._job, self._index, event, self._number)

    def _leave_if_forked(self, error: BaseException | None = None) -> None:
        """A process that the test forked must not report as the rank."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))

    def _flush(self) -> None:
        self._measurer.save()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        output.flush_c_streams()


def _way_of_giving_up(error: BaseException) -> str | None:
    if (unittest := sys.modules.get("unittest")) and isinstance(error, unittest.SkipTest):
        return "skip"
    pytest = sys.modules.get("pytest")
    ways = ("skip", "xfail") if pytest else ()
    return next((how for how in ways if isinstance(error, getattr(pytest, how).Exception)), None)


def _report(error: BaseException, stage: str | None) -> protocol.Failed:
    failure = Failure.from_exception(error)
    return protocol.Failed(
        failure=dataclasses.replace(failure, broken=failure.broken or stage is not None),
        stage=stage or ("exited early" if isinstance(error, SystemExit) else "failed"),
        headline=describe(error).strip().splitlines()[0][:300],
        traceback="".join(traceback.format_exception(type(error), error, _own(error))),
        kind=None if stage else payload.kind_of(error),
    )


def _own(error: BaseException) -> types.TracebackType | None:
    """The traceback, from the first frame that is not the harness's."""
    entry = error.__traceback__
    harness = ("multirank.launch.", "multirank.check.ranks.run")
    while (
        entry and entry.tb_next and entry.tb_frame.f_globals.get("__name__", "").startswith(harness)
    ):
        entry = entry.tb_next
    return entry


def _wait_to_be_killed() -> NoReturn:
    while True:
        time.sleep(3600)
