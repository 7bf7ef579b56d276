"""https://github.com/pytorch/pytorch/issues/188346

`set_model_state_dict` loads with `assign=True` there, which makes a parameter for each name.
"""

from functools import partial

import pytest
import torch

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import meta, parallel
from fixtures.reference import Reference
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#188346",
    about="Loading a full state dict into a model on the meta device silently unties its tied "
    "weights.",
    workaround="tie them again after loading, before you make the optimizer.",
    needs="ddp meta tied",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.5",
    match="AssertionError: one tied weight has become 2",
    in_logs=[],
    seen_on="cpu",
)


def need_loading_onto_meta(load):
    probe = torch.nn.Linear(1, 1, device="meta")
    load(probe, torch.nn.Linear(1, 1).state_dict())
    if probe.weight.is_meta:
        pytest.skip("this torch cannot load a state dict into a model on the meta device")


def train(on_meta):
    whole = models.transformer(32, 32, 1, tied=True)
    model = meta.Start(whole).empty if on_meta else models.transformer(32, 32, 1, tied=True, seed=1)
    available.need_argument(kind := available.need("StateDictOptions"), "broadcast_from_rank0")
    load = partial(available.need("set_model_state_dict"), options=kind(full_state_dict=True))
    need_loading_onto_meta(load)
    load(model, whole.state_dict())
    weights = len({id(model.lm_head.weight), id(model.model.embed_tokens.weight)})
    assert weights == 1, f"one tied weight has become {weights}"
    return Training(parallel.ddp(model), Reference(whole), sharded=False).run()


@pytest.mark.parametrize(
    "on_meta",
    [
        pytest.param(True, id="ddp-eager-tied-meta", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-tied"),
    ],
)
def test_loading_tied_weights(torchrun, on_meta):
    assert_matches_reference(torchrun(train, on_meta, nproc=torchrun.nproc))
