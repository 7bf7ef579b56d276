"""https://github.com/pytorch/pytorch/issues/159359

FSDP2 casts a block's inputs in forward, and not when the block is recomputed.
"""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.precisions import MIXED
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#159359",
    about="Activation checkpointing round an FSDP2 block with mixed precision recomputes in "
    "another dtype.",
    workaround="checkpoint inside the sharded module, or pass inputs that are in bf16 already.",
    also=["pytorch/pytorch#148831"],
    needs="fsdp2 mixed recompute",
    provided="if a block takes an fp32 input",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.3,<2.13",
    match="CheckpointError: .* Recomputed values .* have different metadata",
    # The same shape in another dtype, unless the message was cut before it says.
    in_logs={
        "match": r"Recomputed values .*? have different metadata(?!.*recomputed metadata)"
        r"|saved metadata: \{'shape': ([^)]*\)), 'dtype': (\S+)[^}]*\} "
        r"recomputed metadata: \{'shape': \1, 'dtype': (?!\2)",
        "sure": False,
    },
    seen_on="cpu",
)


class Scaled(wiring.Pair):
    def forward(self, hidden, table):
        return self.second((self.first(hidden) * table).to(hidden.dtype))


class Recomputing(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.block, self.dtype = Scaled(), dtype

    def forward(self, hidden):
        table = torch.full_like(hidden, 2, dtype=self.dtype)  # as a rotary table would be
        return checkpoint(self.block, hidden, table, use_reentrant=False)


def train(dtype):
    def wrap(model):
        units = [model.layers[0], model.layers[1].block, model.layers[2]]
        return parallel.fsdp2(model, MIXED, units=units)

    return Training.of(models.around(Recomputing(dtype)), wrap, MIXED).run()


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float32, id="fsdp2-mixed-eager-fp32", marks=expect(BUG)),
        pytest.param(torch.bfloat16, id="fsdp2-mixed-eager-bf16"),
    ],
)
def test_second_input(torchrun, dtype):
    assert_matches_reference(torchrun(train, dtype, nproc=torchrun.nproc))
