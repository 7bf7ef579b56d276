"""https://github.com/pytorch/pytorch/issues/119535

It gives the wrapper's prefix back to the parameters alone.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#119535",
    about="`set_state_dict` cannot load a DDP model that has saved buffers, such as batch norm's.",
    workaround="load into the model before DDP wraps it.",
    needs="ddp resume",
    provided="with a persistent buffer",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.2,<2.3",
    match=r'Missing key\(s\) in state_dict: "module\.frequencies"',
    where="^_load_model_state_dict$",
    in_logs={
        "match": r'Missing key\(s\) in state_dict: "module\.([\w.]+)".*Unexpected key.*"\1"',
        "hints": False,
    },
    seen_on="cpu",
)


def train(persistent, folder):
    def build(seed):
        model = models.linears(32, 32, 32, seed=seed)
        model.register_buffer("frequencies", model.frequencies, persistent)
        return model

    return Training.of(build(0), parallel.ddp).run_resumed(parallel.ddp(build(1)), folder)


@pytest.mark.parametrize(
    "persistent",
    [
        pytest.param(True, id="ddp-eager-persistent", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-unsaved"),
    ],
)
def test_loading(torchrun, persistent, tmp_path):
    assert_matches_reference(torchrun(train, persistent, tmp_path, nproc=torchrun.nproc))
