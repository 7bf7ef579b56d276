"""Takes a call from a test to its outcome: places it, leases its GPUs, and runs it warm or cold."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from multirank import installed
from multirank.errors import BadCall, LaunchError
from multirank.launch import (
    environment,
    hardware,
    kernels,
    leases,
    placement,
    preload,
    probes,
)
from multirank.launch.call import Call, Outcome, Request
from multirank.launch.channel import Message
from multirank.launch.job import Cluster, Job
from multirank.launch.placement import Placement
from multirank.launch.pool import Pool
from multirank.launch.settings import Settings


@dataclass(frozen=True)
class Launched:
    outcome: Outcome
    device: str
    backend: str
    mode: str


class Launcher:
    """One for each pytest process. It starts nothing before the first call."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.notes: list[str] = []
        """Each thing that the user should be told once, such as why calls are cold."""
        self._pool = Pool()
        self._kernels: kernels.KernelCache | None = None
        self._why_cold: dict[str, str] = {}
        self._sharing: list[Placement] | None = None

    def launch(self, request: Request) -> Launched:
        __tracebackhide__ = True
        if installed.version("torch") is None:
            raise LaunchError(f"torch is not installed for {sys.executable}")
        simulated = "simulated_rank" in request.spec
        cluster = None if simulated else self.settings.cluster
        where = self._place(request.nproc, cluster)
        if simulated:
            where = dataclasses.replace(where, backend="fake")
        # A script may set variables before it imports torch, which a warm rank has long done.
        warm = self.settings.launch != "cold" and not cluster and "script" not in request.spec
        return self._launch_at(where, request, cluster, warm=warm)

    def close(self) -> None:
        self._pool.close()
        if self._kernels is not None:
            self._kernels.close()
            self._kernels = None

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _place(self, nproc: int, cluster: Cluster | None) -> Placement:
        __tracebackhide__ = True
        nodes = cluster.nodes if cluster else 1
        if nproc % nodes:
            raise BadCall(f"nproc={nproc} cannot be spread evenly over {nodes} nodes")
        settings = dataclasses.replace(self.settings, cluster=cluster)
        if where := placement.one_gpu_each(settings, nproc // nodes):
            return where
        gpus = len(hardware.detect().gpus)
        if gpus and settings.share_gpus and not cluster and (shared := self._way_to_share()):
            return dataclasses.replace(shared, gpus=gpus)
        if settings.device == "cuda":
            pytest.skip(f"needs {nproc} GPUs, and {gpus} are visible")
        return placement.CPU

    def _way_to_share(self) -> Placement | None:
        if self._sharing is None:
            self._sharing = []
            probe = probes.request(probes.collectives, 2)
            for way in placement.ways_to_share(gpus=1):
                error = self._launch_at(way, probe, None, warm=False).outcome.error
                if error is None:
                    self._note(f"ranks share GPUs over {way.backend}")
                    self._sharing.append(way)
                    break
                self._note(f"ranks cannot share a GPU over {way.backend}: {_headline(error)}")
        return next(iter(self._sharing), None)

    def _launch_at(
        self, where: Placement, request: Request, cluster: Cluster | None, *, warm: bool
    ) -> Launched:
        __tracebackhide__ = True
        variables = environment.of_caller(on_nodes=cluster is not None) | where.variables
        if where.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if self._kernels is None:
            self._kernels = kernels.KernelCache()
        if not kernels.is_chosen_by_user(variables):
            variables[kernels.VARIABLE] = str(self._kernels.path)
        with _leased(where, cluster) as visible:
            spec = {
                "env": variables | visible | request.spec.get("variables", {}),
                "cwd": os.getcwd(),
                "sys_path": [os.fspath(entry) for entry in sys.path],
                "device": where.device,
                "backend": where.backend,
                "gpu_count": where.gpus,
                "on_nodes": cluster is not None,
            }
            self._kernels.begin_call()
            outcome = self._run_warm(request, spec, variables) if warm else None
            mode = "cold" if outcome is None else "warm"
            if outcome is None:
                job = Job(request.nproc, variables | visible, cluster=cluster)
                with contextlib.closing(job):
                    job.wait_until_ready(self.settings.launch_timeout)
                    outcome = Call(job, request, self.settings.launch_timeout).run(spec)
            self._kernels.end_call(tidy=outcome.tidy)
        return Launched(outcome, where.device, where.backend, mode)

    def _run_warm(
        self, request: Request, spec: Message, variables: dict[str, str]
    ) -> Outcome | None:
        """None if forking is not safe here."""
        __tracebackhide__ = True
        device = spec["device"]
        while device not in self._why_cold:
            reused = self._pool.take(request.nproc, variables)
            job = reused or self._start_warm(request.nproc, spec, variables)
            if job is None:
                break
            try:
                outcome = Call(job, request, self.settings.launch_timeout).run(spec)
            finally:
                died_while_idle = reused is not None and not job.is_running()
                self._pool.put(job)
            if outcome.began or not died_while_idle:
                return outcome
        if self.settings.launch == "warm":
            raise LaunchError(f"cannot launch warm on {device}: {self._why_cold[device]}")
        self._note(f"calls on {device} are cold: {self._why_cold[device]}")
        return None

    def _start_warm(self, nproc: int, spec: Message, variables: dict[str, str]) -> Job | None:
        __tracebackhide__ = True
        on_cuda = spec["device"] == "cuda"
        modules = [*preload.TORCH_MODULES, *self.settings.preload]
        width = max(nproc, self.settings.nproc)  # or the first usual call would start it again
        job = Job(width, variables, preload=modules, on_cuda=on_cuda)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(job.close)
            job.wait_until_ready(self.settings.launch_timeout)
            why_not = job.reports[0]["unsafe"]
            if left_out := job.reports[0]["left_out"]:
                self._note(f"not preloaded, as they touch CUDA: {', '.join(left_out)}")
            if on_cuda and not why_not and spec["backend"] != "fake":
                probe = probes.request(probes.collectives, nproc)
                error = Call(job, probe, self.settings.launch_timeout).run(spec).error
                why_not = error and f"forked ranks failed a collective: {_headline(error)}"
            if why_not:
                self._why_cold[spec["device"]] = why_not
                return None
            cleanup.pop_all()
        return job


def _headline(error: BaseException) -> str:
    return str(error).partition("\n")[0]


@contextlib.contextmanager
def _leased(where: Placement, cluster: Cluster | None) -> Iterator[dict[str, str]]:
    """The variable that shows ranks their GPUs and no others. A cluster hands out its own."""
    if where.device == "cpu" or cluster:
        yield {}
        return
    selectors = {gpu.identity: gpu.selector for gpu in hardware.detect().gpus}
    with leases.lease(list(selectors), where.gpus, leases.default_folder()) as held:
        yield {"CUDA_VISIBLE_DEVICES": ",".join(selectors[gpu] for gpu in held)}
