"""https://github.com/pytorch/pytorch/issues/163940

The checkpoint takes it for a replicated tensor. Later releases refuse it.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import multirank
from fixtures import available
from fixtures.gaps import may_be_refused
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#163940",
    about="Saving a DTensor that is a partial sum silently stores one rank's part of it.",
    workaround="redistribute it to `Replicate()` first.",
    needs="tp save",
    provided="with a partial sum in the state",
    upstream=("closed", "2026-12-26", "a pull request"),
    when="torch>=2.5,<2.10",
    match=r"AssertionError: a sum of 2 was saved as 1\b",
    in_logs=[],
    seen_on="cpu",
)


def train(reduced, folder):
    ones, mesh = torch.ones(1, device=multirank.device()), parallel.mesh()
    total = available.need_public("DTensor").from_local(ones, mesh, [available.need("Partial")()])
    if reduced:
        total = total.redistribute(mesh, [available.need("Replicate")()])
    dcp.save({"total": total}, checkpoint_id=folder)
    dcp.load({"total": (loaded := torch.zeros(1))}, checkpoint_id=folder)
    saved = int(loaded)
    assert saved == 2, f"a sum of 2 was saved as {saved}"


@pytest.mark.parametrize(
    "reduced",
    [
        pytest.param(False, id="tp-eager-partial", marks=expect(BUG)),
        pytest.param(True, id="tp-eager-reduced"),
    ],
)
def test_saving_a_sum(torchrun, reduced, tmp_path):
    with may_be_refused("not supported for DTensor with partial", not reduced):
        torchrun(train, reduced, tmp_path, nproc=2)
