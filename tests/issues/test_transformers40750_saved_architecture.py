"""https://github.com/huggingface/transformers/issues/40750

`fully_shard` swaps the model's class for a subclass, and the config takes that one's name.
"""

import json

import pytest
import torch.distributed as dist

from fixtures import models, shards
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#40750",
    about="`save_pretrained` silently names an architecture that does not exist, for a model under "
    "FSDP2.",
    workaround="correct `architectures` in the saved config.json.",
    needs="fsdp2 save",
    provided="with `save_pretrained`",
    upstream=("closed", "2026-12-26"),
    when="transformers>=4.41,<4.57",
    match="AssertionError: it was saved as FSDPLlamaForCausalLM",
    in_logs=[],
    seen_on="cpu",
)


def train(wrap, folder):
    model = models.llama(layers=1)
    training = Training.of(model, wrap)
    run = training.run()
    weights = shards.whole_weights(training.model)
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0, state_dict=weights)
    if dist.get_rank() == 0:
        architectures = json.loads((folder / "config.json").read_text())["architectures"]
        assert architectures == ["LlamaForCausalLM"], f"it was saved as {architectures[0]}"
    return run


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(parallel.fsdp2, id="fsdp2-eager", marks=expect(BUG)),
        pytest.param(parallel.ddp, id="ddp-eager"),
    ],
)
def test_saving(torchrun, wrap, tmp_path):
    assert_matches_reference(torchrun(train, wrap, tmp_path, nproc=torchrun.nproc))
