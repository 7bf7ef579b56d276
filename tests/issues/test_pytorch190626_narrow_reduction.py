"""https://github.com/pytorch/pytorch/issues/190626

`reduce_dtype` is applied only after the partial sums of the TP ranks have been added, so that
512 + 1 comes to 512.
"""

import pytest
import torch.distributed as dist
from torch import nn

from fixtures import available, bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FP32, MIXED
from fixtures.training import Training
from multirank.bugs.marker import expect

HOME = "torch.distributed.tensor.parallel"


def train(precision, sequence):
    available.need_public("DTensor")
    mesh = parallel.mesh(data=dist.get_world_size() // 2, tensor=2)
    whole, by_position = available.need("Replicate")(), available.need("Shard")(1)
    styles = [
        available.need("PrepareModuleInput")(
            input_layouts=whole, desired_input_layouts=by_position
        ),
        available.need("SequenceParallel")(),
        available.need("PrepareModuleOutput", HOME)(
            output_layouts=by_position, desired_output_layouts=whole
        ),
    ]

    def wrap(model):
        for style in styles if sequence else ():
            available.need("parallelize_module")(model.layers[1], mesh["tensor"], style)
        return parallel.fsdp2(model, precision, mesh["data"])

    model = models.around(nn.LayerNorm(32))
    return Training.of(model, wrap, precision, split=Split.over(mesh["data"])).run()


@pytest.mark.parametrize(
    ("precision", "sequence"),
    [
        pytest.param(
            MIXED, True, id="fsdp2-tp-sp-mixed-eager", marks=expect(bugs.NARROW_TP_REDUCTION)
        ),
        pytest.param(MIXED, False, id="fsdp2-mixed-eager"),
        pytest.param(FP32, True, id="fsdp2-tp-sp-fp32-eager"),
    ],
)
def test_norm_gradient(torchrun, precision, sequence):
    nproc = widths.two_dimensions(torchrun.nproc)
    assert_matches_reference(torchrun(train, precision, sequence, nproc=nproc))
