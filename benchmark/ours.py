"""The bodies under multirank, under a bare torchrun, and in ranks that are already up."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable

import pytest

from benchmark import bodies
from benchmark.plan import CASES, RANKS
from multirank.plugin.fixture import Torchrun

each_case = pytest.mark.parametrize("body", [pytest.param(b, id=f"{b}-{n}") for b, n in CASES])


@each_case
def test_fixture(torchrun: Torchrun, body: str) -> None:
    torchrun(getattr(bodies, body), nproc=RANKS)


@each_case
def test_bare(body: str) -> None:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    subprocess.run([*torchrun, "-m", "benchmark.bodies", body], check=True)


@pytest.mark.parametrize("body", dict(CASES))
def test_floor(torchrun: Torchrun, body: str, record_property: Callable[..., None]) -> None:
    for seconds in torchrun(bodies.again_and_again, body, 3, nproc=RANKS)[0]:
        record_property("seconds", seconds)
