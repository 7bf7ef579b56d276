"""https://github.com/meta-pytorch/torchtune/issues/1072

FSDP2 gathers NF4 weights through hooks of their own, which a state dict's gather does not use.
"""

import pytest
import torch
from torch import nn

from fixtures import available, bugs, models
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "meta-pytorch/torchtune#1072",
    about="The full state dict of an FSDP2 model with QLoRA's NF4 weights cannot be gathered.",
    workaround="call each module's `unshard()`, and read its parameters.",
    also=["pytorch/ao#2449"],
    needs="fsdp2 fullstate",
    provided="with torchao's NF4 weights",
    upstream=("fixed", "2026-12-31"),
    when="torchao>=0.4,<0.12",
    match=r"NF4Tensor dispatch: attempting to run _c10d_functional\.all_gather_into_tensor",
    seen_on="cpu",
)
LATER = bugs.UNKNOWN_WRAPPER.but(needs="fsdp2 fullstate", provided="with torchao's NF4 weights")


def gather(quantized):
    model = models.linears(256, 128)
    weight = model.layers[0].weight.detach()
    if quantized:
        weight = available.need("to_nf4")(weight)
    expected = weight.to(torch.float32).clone()
    model.layers[0].weight = nn.Parameter(weight, requires_grad=False)
    whole = available.need("StateDictOptions")(full_state_dict=True)
    (found,) = available.need("get_model_state_dict")(parallel.fsdp2(model), options=whole).values()
    assert torch.equal(found.to(torch.float32), expected)


@pytest.mark.parametrize(
    "quantized",
    [
        pytest.param(True, id="fsdp2-eager-fullstate-nf4", marks=expect(BUG, LATER)),
        pytest.param(False, id="fsdp2-eager-fullstate"),
    ],
)
def test_state_dict(torchrun, quantized):
    torchrun(gather, quantized, nproc=2)  # the weight has two blocks of scales
