"""https://github.com/huggingface/accelerate/issues/3896

It saves the moments under the parameters' names, and asks for them by their numbers.
"""

import types

import pytest
import torch.distributed as dist

from fixtures import available, loaders, models, resuming
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#3896",
    about="accelerate cannot load a sharded FSDP2 checkpoint into an optimizer that has stepped.",
    workaround="save and load with `torch.distributed.checkpoint` itself.",
    also=["huggingface/accelerate#3971", "huggingface/accelerate#3904"],
    needs="fsdp2 resume",
    provided="through accelerate, with `SHARDED_STATE_DICT`",
    upstream=("open", "2026-12-31", "a fix is merged"),
    when="accelerate>=1.7,<1.13",
    match=r"Missing key in checkpoint state_dict: optimizer\.state\.0\.step",
    in_logs={"where": "^load_fsdp_optimizer$", "hints": False},
    seen_on="cpu",
)


def through_accelerate(model, optimizer, folder):
    loaders.accelerator()
    kind = available.need("FullyShardedDataParallelPlugin", "accelerate.utils")
    available.need_argument(kind, "fsdp_version")
    plugin = kind(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    # Without a GPU, a real Accelerator turns FSDP off.
    job = types.SimpleNamespace(process_index=dist.get_rank(), wait_for_everyone=dist.barrier)
    for name in ("save_fsdp_optimizer", "load_fsdp_optimizer"):
        available.need(name, "accelerate.utils")(plugin, job, optimizer, model, str(folder))


def through_torch(model, optimizer, folder):
    resuming.save(model, optimizer, folder)
    resuming.load(model, optimizer, folder)


def train(round_trip, folder):
    training = Training.of(models.linears(32, 32, 32), parallel.fsdp2)
    training.step()
    round_trip(training.model, training.stepper, folder)
    return training.run()


@pytest.mark.parametrize(
    "round_trip",
    [
        pytest.param(through_accelerate, id="fsdp2-eager-accelerate", marks=expect(BUG)),
        pytest.param(through_torch, id="fsdp2-eager-torch"),
    ],
)
def test_loading(torchrun, round_trip, tmp_path):
    assert_matches_reference(torchrun(train, round_trip, tmp_path, nproc=torchrun.nproc))
