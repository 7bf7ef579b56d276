"""The warm jobs that a pytest process keeps between calls."""

from __future__ import annotations

from collections.abc import Mapping

from multirank.launch.driver.job import Job
from multirank.launch.driver.variables import differences

SIZE = 2
"""One for the usual environment, and one for a test that changes a variable read at import."""


class Pool:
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
