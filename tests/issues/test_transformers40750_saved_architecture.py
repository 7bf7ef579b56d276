"""`save_pretrained` silently names an architecture that does not exist, for a model under FSDP2.

https://github.com/huggingface/transformers/issues/40750

`fully_shard` swaps the model's class for a subclass, and the config takes that one's name.

Workaround: correct `architectures` in the saved config.json.
"""

import json

import pytest
import torch.distributed as dist

from fixtures import models, shards
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training

BUG = pytest.mark.known_bug(
    "huggingface/transformers#40750",
    when="transformers>=4.41,<4.57",
    match=r"assert \['FSDPLlamaForCausalLM'\] == \['LlamaForCausalLM'\]",
    seen_on="cpu",
    needs="fsdp2 save",
    provided="with `save_pretrained`",
    upstream=("closed", "2026-12-26"),
    in_logs=[],
)


def train(wrap, folder):
    model = models.llama(layers=1)
    training = Training.of(model, wrap)
    run = training.run()
    weights = shards.whole_weights(training.model, training.reference.shapes)
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0, state_dict=weights)
    if dist.get_rank() == 0:
        architectures = json.loads((folder / "config.json").read_text())["architectures"]
        assert architectures == ["LlamaForCausalLM"]
    return run


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(parallel.fsdp2, id="fsdp2-eager", marks=BUG),
        pytest.param(parallel.ddp, id="ddp-eager"),
    ],
)
def test_saving(torchrun, wrap, tmp_path):
    assert_matches_reference(torchrun(train, wrap, tmp_path, nproc=torchrun.nproc))
