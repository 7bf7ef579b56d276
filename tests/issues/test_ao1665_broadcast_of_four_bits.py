"""https://github.com/pytorch/ao/issues/1665

DDP joins the parameters into one tensor to broadcast them, and NF4 weights had no `cat`.
"""

import pytest
import torch
from torch import nn

from fixtures import available, bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#1665",
    about="DDP cannot wrap a model with torchao's NF4 weights, as QLoRA has.",
    workaround="list those weights in the model's `_ddp_params_and_buffers_to_ignore`.",
    needs="ddp",
    provided="with torchao's NF4 weights",
    upstream=("fixed", "2026-12-31"),
    when="torchao>=0.4,<0.9",
    match=r"NF4Tensor dispatch: attempting to run aten\.cat\.default",
    seen_on="cpu",
)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        signs = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)).sign()
        self.weight = nn.Parameter(signs / 16, requires_grad=False)  # which NF4 holds exactly

    def forward(self, hidden):
        return nn.functional.linear(hidden, self.weight)


def train(quantized):
    def wrap(model):
        layer = model.layers[1]
        if quantized:
            weight = available.need("to_nf4")(layer.weight.detach())
            layer.weight = nn.Parameter(weight, requires_grad=False)
        wrapped = parallel.ddp(model)
        # What was broadcast, as plain numbers that can be compared.
        layer.weight = nn.Parameter(layer.weight.to(torch.float32), requires_grad=False)
        return wrapped

    return Training.of(models.around(Frozen(), 128), wrap).run()


@pytest.mark.parametrize(
    "quantized",
    [
        pytest.param(True, id="ddp-eager-nf4", marks=expect(BUG, bugs.ANY_SUBCLASS)),
        pytest.param(False, id="ddp-eager"),
    ],
)
def test_wrapping(torchrun, quantized):
    assert_matches_reference(torchrun(train, quantized, nproc=torchrun.nproc))
