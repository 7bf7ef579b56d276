"""https://github.com/meta-pytorch/torchtune/issues/1987

By default, 16,384 numbers share a scale of their scales, and each rank must get as many of those.
"""

import pytest
import torch
from torch import nn

import multirank
from fixtures import available, models
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "meta-pytorch/torchtune#1987",
    about="FSDP2 cannot shard an NF4 weight whose blocks of scales the ranks do not divide, though "
    "they divide its rows.",
    workaround="quantize with a smaller `scaler_block_size`.",
    also=["meta-pytorch/torchtune#1994"],
    needs="fsdp2",
    provided="with torchao's NF4 weights",
    upstream=("fixed", "2026-12-31", "torchtune works round it"),
    when="torchao>=0.4",
    match=r"quantization_factor\.numel\(\) not divisible by",
    seen_on="cpu",
)


def shard(block):
    model = models.linears(128, 128)
    layer = model.layers[0]
    weight = available.need("to_nf4")(layer.weight.detach(), scaler_block_size=block)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.forward = lambda hidden: nn.functional.linear(hidden, layer.weight.to(hidden.dtype))
    tokens = torch.arange(32, device=multirank.device())
    expected = model(tokens)
    assert torch.equal(parallel.fsdp2(model)(tokens), expected)


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(256, id="fsdp2-eager-nf4-default", marks=expect(BUG)),
        pytest.param(16, id="fsdp2-eager-nf4-smaller"),
    ],
)
def test_sharding(torchrun, block):
    torchrun(shard, block, nproc=2)
