"""https://github.com/NVIDIA-NeMo/Automodel/issues/1085

The checkpoint's writer hands safetensors torchao's wrapper round the weight, which has no storage.
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from fixtures import available, models, shards, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "NVIDIA-NeMo/Automodel#1085",
    about="Weights that FSDP2 gathers in float8 cannot be saved as safetensors.",
    workaround="use the default writer, or turn `enable_fsdp_float8_all_gather` off.",
    needs="fsdp2 float8 gather save",
    provided="as safetensors",
    upstream=("open", "2026-12-26"),
    when="torch>=2.9",
    match="access the data pointer on an invalid python storage",
    in_logs={"where": "^safetensors/", "sure": False},
    seen_on="cpu",
)


def train(precision, folder):
    writer, load_file = available.need("HuggingFaceStorageWriter"), available.need("load_file")
    available.need_argument(writer, "save_distributed")
    training = Training.of(models.linears(32, widths.for_each_rank(16)), parallel.fsdp2, precision)
    run, weight = training.run(), training.model.layers[0].weight
    dcp.save({"weight": weight.detach()}, storage_writer=writer(str(folder), save_distributed=True))
    saved = [load_file(path)["weight"] for path in sorted(folder.rglob("*.safetensors"))]
    assert torch.equal(saved[dist.get_rank()], shards.local(weight).cpu())
    return run


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(FLOAT8_GATHER, id="fsdp2-float8-gather-eager", marks=expect(BUG)),
        pytest.param(FLOAT8, id="fsdp2-float8-eager"),
    ],
)
def test_saving(torchrun, precision, tmp_path):
    assert_matches_reference(torchrun(train, precision, tmp_path, nproc=torchrun.nproc))
