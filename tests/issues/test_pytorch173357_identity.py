"""https://github.com/pytorch/pytorch/issues/173357

DTensor has no rule for the operator that it calls. The fix is for replicated weights, as here: on
sharded ones it still fails.
"""

import pytest
import torch
from torch import nn

from fixtures import available, models
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#173357",
    about="`nn.init.eye_` fails on a weight that is a DTensor.",
    workaround="copy `distribute_tensor` of `torch.eye` into the weight.",
    needs="fsdp2|tp meta",
    provided="with `nn.init.eye_`",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.5,<2.11",
    match=r"aten(::|\.)eye\.m_out",
    seen_on="cpu",
)


def train(fill):
    available.need_public("DTensor")
    model = available.need("distribute_module")(models.linears(32, 32), parallel.mesh())
    weight = getattr(nn.init, fill)(model.layers[0].weight)
    assert torch.equal(weight.full_tensor().cpu(), getattr(nn.init, fill)(torch.empty(32, 32)))


@pytest.mark.parametrize(
    "fill",
    [
        pytest.param("eye_", id="tp-eager-eye", marks=expect(BUG)),
        pytest.param("ones_", id="tp-eager-ones"),
    ],
)
def test_initialising_a_replica(torchrun, fill):
    torchrun(train, fill, nproc=torchrun.nproc)
