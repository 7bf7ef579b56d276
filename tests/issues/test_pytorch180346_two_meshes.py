"""https://github.com/pytorch/pytorch/issues/180346

It stacks the norms of all gradients, and DTensors stack only on one mesh. Experts often have a mesh
of their own.
"""

import pytest
import torch.distributed as dist

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#180346",
    about="`clip_grad_norm_` fails on gradients that live on different device meshes.",
    workaround="take the norm for each mesh apart, join them as plain numbers, and scale by hand.",
    needs="fsdp2|tp clip",
    provided="with parameters on two meshes",
    upstream=("feature request", "2026-12-26"),
    when="torch>=2.5",
    match="(?i)must have the same mesh|cross-mesh operation",
    in_logs={"where": "^torch/nn/utils/clip_grad"},
    seen_on="cpu",
)


def train(two_meshes):
    available.need_public("DTensor")

    def wrap(model):
        fully_shard = parallel.need_fully_shard()
        mesh = parallel.mesh(replicate=1, shard=dist.get_world_size())
        fully_shard(model.layers[0], mesh=parallel.mesh() if two_meshes else mesh)
        return fully_shard(model, mesh=mesh)

    return Training.of(models.linears(32, 32, 32), wrap, loop=Loop(max_norm=0.05)).run()


@pytest.mark.parametrize(
    "two_meshes",
    [
        pytest.param(True, id="fsdp2-hsdp-eager-two", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-hsdp-eager-one"),
    ],
)
def test_clipping(torchrun, two_meshes):
    assert_matches_reference(torchrun(train, two_meshes, nproc=torchrun.nproc))
