"""Takes a call from a test to its outcome: places it, leases its GPUs, and runs it warm or cold."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
import pytest

from multirank.base import installed
from multirank.base.errors import LaunchError
from multirank.launch import payload
from multirank.launch.driver import kernels
from multirank.launch.driver.call import Call, Outcome, Request
from multirank.launch.driver.job import Job, Pool
from multirank.launch.driver.variables import of_caller
from multirank.launch.gpus import hardware, leases, placement, probes
from multirank.launch.gpus.placement import Placement
from multirank.launch.options import Cluster, Options
from multirank.launch.protocol import CallSpec, Preload, Task

_PROBE_TIMEOUT = 60.0
_IMPORTERS = 2


@dataclass(frozen=True)
class Launched:
    outcome: Outcome
    where: Placement
    mode: str
    reruns: int = 0


def probe(function: Callable[[], object], nproc: int) -> Request:
    return Request(nproc, _PROBE_TIMEOUT, payload=payload.dump_call(function, (), {}))


class Launcher:
    """One for each pytest process. It starts nothing before the first call."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.notes: list[str] = []
        """Each thing that the user should be told once, such as why calls are cold."""
        self.call: Call | None = None
        """The one that is running, that was interrupted, or whose ranks are kept for a debugger."""
        self._resources = contextlib.ExitStack()
        self._pool = Pool()
        self._kernels: kernels.KernelCache | None = None
        self._why_cold: dict[str, str] = {}
        self._sharing: dict[Cluster | None, Placement | None] = {}
        self._gpus_of_a_node: int | None = None
        self.on_interrupt: Callable[[BaseException, Call], None] = lambda error, call: None
        """Is called while the ranks of an interrupted call are still there."""

    def launch(self, request: Request) -> Launched:
        __tracebackhide__ = True
        self.release()
        if installed.version("torch") is None:
            raise LaunchError(f"torch is not installed for {sys.executable}")
        simulated = request.task.simulated is not None
        cluster = None if simulated else self.options.cluster
        where = self._place(request.nproc, dataclasses.replace(self.options, cluster=cluster))
        if simulated:
            where = dataclasses.replace(where, backend="fake")
        # A script may set variables before it imports torch, which a warm rank has long done.
        warm = self.options.launch != "cold" and not cluster and not request.task.is_plain_script
        launched = self._launch_at(where, request, cluster, warm=warm)
        # A script is left alone: it may have written files that a second run would find.
        if not launched.outcome.died_in_gloo or request.task.script or request.follower:
            return launched
        self.release()
        self._note("a rank died inside gloo, so its call was run once more")
        return dataclasses.replace(self._launch_at(where, request, cluster, warm=warm), reruns=1)

    def release(self) -> None:
        """Ends the last call's ranks, if they were kept, and gives back their GPUs."""
        if self.call is not None:
            self.call.close()
        self.call = None
        self._resources.close()

    def close(self) -> None:
        self.release()
        self._pool.close()
        if self._kernels is not None:
            self._kernels.close()
            self._kernels = None

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _place(self, nproc: int, options: Options) -> Placement:
        __tracebackhide__ = True
        gpus = self._gpus(options.cluster) if placement.wants_gpus(options) else 0
        if where := placement.one_gpu_each(options, nproc, gpus):
            return where
        if options.cluster not in self._sharing:
            self._sharing[options.cluster] = self._way_to_share(options, gpus)
        if where := self._sharing[options.cluster]:
            return where
        if options.device == "cuda":
            pytest.skip(f"needs {nproc} GPUs, and {gpus * options.nodes} are visible")
        self._note("calls with more ranks than there are GPUs ran on the CPU")
        return placement.CPU

    def _gpus(self, cluster: Cluster | None) -> int:
        """How many each machine has. Nodes are asked, and the one with the fewest decides."""
        __tracebackhide__ = True
        if cluster is None:
            return len(hardware.detect().gpus)
        if self._gpus_of_a_node is None:
            seeing_gpus = dataclasses.replace(placement.CPU, variables={})
            asking = probe(probes.gpus, cluster.nodes)
            outcome = self._launch_at(seeing_gpus, asking, cluster, warm=False).outcome
            if outcome.error is not None:
                raise LaunchError(f"the nodes' GPUs could not be counted: {outcome.error}")
            self._gpus_of_a_node = min(outcome.values)
        return self._gpus_of_a_node

    def _way_to_share(self, options: Options, gpus: int) -> Placement | None:
        two_on_each = probe(probes.training, 2 * options.nodes)
        for way in placement.ways_to_share(options, gpus):
            on_one = dataclasses.replace(way, gpus=1)
            launched = self._launch_at(on_one, two_on_each, options.cluster, warm=False)
            if (error := launched.outcome.error) is None:
                return way
            self._note(f"ranks cannot share a GPU over {way.backend}: {_headline(error)}")
        return None

    def _launch_at(
        self, where: Placement, request: Request, cluster: Cluster | None, *, warm: bool
    ) -> Launched:
        __tracebackhide__ = True
        exact = where.device != "cpu" and (self.options.exact or bool(request.task.watch))
        variables = of_caller(on_nodes=cluster is not None) | where.variables
        variables |= placement.EXACT if exact else {}
        self._kernels = cache = self._kernels or kernels.KernelCache(self.options.quick_compiles)
        if not kernels.is_chosen_by_user(variables):
            variables[kernels.VARIABLE] = str(cache.path)
        try:
            visible = self._resources.enter_context(_leased(where, cluster))
            spec = CallSpec(
                task=request.task,
                forwarding=request.observer.forwarding() if request.observer else None,
                nproc=request.nproc,
                variables=variables | visible,
                cwd=os.getcwd(),
                sys_path=[os.fspath(entry) for entry in sys.path],
                device=where.device,
                backend=where.backend,
                gpus=where.gpus,
                exact=exact,
                on_nodes=cluster is not None,
            )
            cache.begin_call()
            outcome = self._run_warm(request, spec, variables) if warm else None
            mode = "cold" if outcome is None else "warm"
            if outcome is None:
                job = Job(request.nproc, spec.variables, cluster=cluster)
                self._resources.callback(job.close)
                job.wait_until_ready(self.options.launch_timeout)
                outcome = self._run(job, request, spec)
            cache.end_call(tidy=outcome.tidy)
        finally:
            if self.call is None or self.call.examinable is None:
                self.release()
        return Launched(outcome, where, mode)

    def _run(self, job: Job, request: Request, spec: CallSpec) -> Outcome:
        __tracebackhide__ = True
        self.call = Call(job, request, spec, self.options.launch_timeout)
        try:
            return self.call.run()
        except BaseException as error:
            self.on_interrupt(error, self.call)
            raise

    def _run_warm(
        self, request: Request, spec: CallSpec, variables: dict[str, str]
    ) -> Outcome | None:
        """None if forking is not safe here."""
        __tracebackhide__ = True
        device = spec.device
        while device not in self._why_cold:
            reused = self._pool.take(request.nproc, variables)
            job = reused or self._start_warm(spec, variables)
            if job is None:
                break
            try:
                outcome = self._run(job, request, spec)
            finally:
                died_while_idle = reused is not None and not job.is_running()
                self._pool.put(job)
            if outcome.began or not died_while_idle:
                return outcome
        if self.options.launch == "warm":
            raise LaunchError(f"cannot launch warm on {device}: {self._why_cold[device]}")
        self._note(f"calls on {device} are cold: {self._why_cold[device]}")
        return None

    def _start_warm(self, spec: CallSpec, variables: dict[str, str]) -> Job | None:
        __tracebackhide__ = True
        on_cuda = spec.device == "cuda"
        alike = on_cuda and len({gpu.name for gpu in hardware.detect().gpus}) == 1
        wanted = Preload(list(self.options.preload), on_cuda, alike, self.options.quick_compiles)
        with contextlib.ExitStack() as cleanup:
            for importers in (_IMPORTERS, spec.nproc):
                cleanup.close()
                job = Job(importers, variables, preload=wanted)
                cleanup.callback(job.close)
                job.wait_until_ready(self.options.launch_timeout)
                if job.widen(spec.nproc):
                    break
            if left_out := job.ready[0].left_out:
                self._note(f"not preloaded, as they touch CUDA: {', '.join(left_out)}")
            if why_not := job.ready[0].unsafe or (on_cuda and self._why_forks_fail(job, spec)):
                self._why_cold[spec.device] = why_not
                return None
            cleanup.pop_all()
        return job

    def _why_forks_fail(self, job: Job, spec: CallSpec) -> str:
        """A simulated call has one GPU, and its group would pass whatever it was asked."""
        backend = "nccl" if spec.backend == "fake" else spec.backend
        real = msgspec.structs.replace(spec, task=Task(), forwarding=None, backend=backend)
        error = self._run(job, probe(probes.collectives, spec.nproc), real).error
        return f"forked ranks failed a collective: {_headline(error)}" if error else ""


def _headline(error: BaseException) -> str:
    return str(error).partition("\n")[0]


@contextlib.contextmanager
def _leased(where: Placement, cluster: Cluster | None) -> Iterator[dict[str, str]]:
    """The variable that shows ranks their GPUs and no others. A cluster hands out its own."""
    if where.device != "cuda" or cluster:
        yield {}
        return
    selectors = {gpu.identity: gpu.selector for gpu in hardware.detect().gpus}
    with leases.lease(list(selectors), where.gpus, leases.default_folder()) as held:
        yield {"CUDA_VISIBLE_DEVICES": ",".join(selectors[gpu] for gpu in held)}
