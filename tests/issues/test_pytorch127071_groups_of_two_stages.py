"""https://github.com/pytorch/pytorch/issues/127071

The list of parameter groups is saved by position, and of equal keys one rank's copy is written.
"""

from functools import partial

import pytest

from fixtures import models, resuming
from fixtures.gaps import assert_matches_reference
from fixtures.plans import pipeline
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#127071",
    about="The stages of a pipeline save their optimizers' settings under the same keys, so a "
    "checkpoint keeps only one stage's.",
    workaround="set `flatten_optimizer_state_dict=True` to save and to load.",
    also=["pytorch/pytorch#126595"],
    needs="pipeline resume",
    upstream=("closed", "2026-12-26", "a pull request, which adds the workaround"),
    when="torch>=2.6",
    match="KeyError: '(betas|lr|params)'",
    in_logs={"match": "KeyError: 'betas'", "sure": False},
    seen_on="cpu",
)


def train(flattened, folder):
    load, save = (partial(way, flat=flattened) for way in (resuming.load, resuming.save))
    training = pipeline.training(models.linears(32, 32, 32))
    fresh = pipeline.keep_stage(models.linears(32, 32, 32, seed=1), training.loop.mesh)
    return training.run_resumed(fresh, folder, load, save)


@pytest.mark.parametrize(
    "flattened",
    [
        pytest.param(False, id="pipeline-gpipe-eager-resume", marks=expect(BUG)),
        pytest.param(True, id="pipeline-gpipe-eager-resume-flattened"),
    ],
)
def test_resuming_each_stage(torchrun, flattened, tmp_path):
    assert_matches_reference(torchrun(train, flattened, tmp_path, nproc=2))
