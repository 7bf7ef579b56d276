"""https://github.com/huggingface/accelerate/issues/3898

It takes every entry of the state dict for a DTensor, and FSDP2 does not shard buffers.
"""

import copy
import inspect
import types

import pytest
import torch
import torch.distributed as dist

import multirank
from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#3898",
    about="accelerate cannot send the first rank's weights to an FSDP2 model that has a saved "
    "buffer, such as a router's bias.",
    workaround="turn `cpu_ram_efficient_loading` off.",
    also=["huggingface/accelerate#4023"],
    needs="fsdp2 meta",
    provided="with accelerate's `cpu_ram_efficient_loading`, and a persistent buffer",
    upstream=("closed", "2026-12-31"),
    when="accelerate>=1.6,<1.15",
    match="'Tensor' object has no attribute 'device_mesh'",
    where="^fsdp2_load_full_state_dict$",
    in_logs={"hints": False},
    seen_on="cpu",
)


def train(persistent):
    def wrap(model):
        load = available.need("fsdp2_load_full_state_dict", "accelerate.utils")
        if ".cuda()" in inspect.getsource(load) and multirank.device().type != "cuda":
            pytest.skip("this accelerate loads only on CUDA")
        weights = copy.deepcopy(model.state_dict())
        for parameter in model.parameters():
            parameter.detach().zero_()
        # Without a GPU, a real Accelerator turns FSDP off.
        job = types.SimpleNamespace(is_main_process=dist.get_rank() == 0, device=multirank.device())
        load(job, parallel.fsdp2(model), weights)
        return model

    model = models.linears(32, 32, 32)
    model.layers[0].register_buffer("counts", torch.ones(4, device=multirank.device()), persistent)
    return Training.of(model, wrap).run()


@pytest.mark.parametrize(
    "persistent",
    [
        pytest.param(True, id="fsdp2-eager-persistent", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager-unsaved"),
    ],
)
def test_loading(torchrun, persistent):
    assert_matches_reference(torchrun(train, persistent, nproc=torchrun.nproc))
