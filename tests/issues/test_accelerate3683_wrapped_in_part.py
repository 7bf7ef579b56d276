"""https://github.com/huggingface/accelerate/issues/3683

It takes any model with a compiled part for one that its own `compile_regions` has made.
"""

import dataclasses

import pytest
import torch

from fixtures import models, trainer
from fixtures.gaps import assert_matches_reference
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#3683",
    about="Trainer and `unwrap_model` fail on a model of which only some modules are compiled.",
    workaround="compile those modules in place, with `module.compile()`.",
    also=["huggingface/accelerate#3879"],
    needs="trainer compile block",
    provided="if the blocks are replaced by `torch.compile(block)`",
    upstream=("fixed", "2026-12-31"),
    when="accelerate>=1.7,<1.13",
    match="KeyError: '_orig_mod'|object has no attribute '_orig_mod'",
    where="^extract_model_from_parallel$",
    seen_on="cpu",
)


def train(in_place, folder):
    def wrap(model):
        (block,) = models.blocks(model)
        if in_place:
            block.mlp.compile(backend="aot_eager")
        else:
            block.mlp = torch.compile(block.mlp, backend="aot_eager")
        return model

    training = Training.of(models.llama(32, 32, 1), wrap, sharded=False, compiled=True)
    return trainer.run(training, folder, dataclasses.replace(trainer.EQUAL, accumulated=1))


@pytest.mark.parametrize(
    "in_place",
    [
        pytest.param(False, id="ddp-trainer-compile-block-aot-replaced", marks=expect(BUG)),
        pytest.param(True, id="ddp-trainer-compile-block-aot-inplace"),
    ],
)
def test_unwrapping(torchrun, in_place, tmp_path):
    assert_matches_reference(torchrun(train, in_place, tmp_path, nproc=torchrun.nproc))
