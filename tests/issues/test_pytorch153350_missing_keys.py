"""https://github.com/pytorch/pytorch/issues/153350

With `full_state_dict=True`, `set_model_state_dict` first fills the gaps from the model itself.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#153350",
    about="Loading a full state dict silently reports no missing keys, though a weight is missing.",
    workaround="compare the keys yourself, or load a sharded state dict.",
    needs="fsdp2 resume",
    provided="from a full state dict that lacks a weight",
    upstream=("open", "2026-12-26"),
    when="torch>=2.6",
    match=r"AssertionError: the keys reported as missing are \[\]",
    in_logs=[],
    seen_on="cpu",
)


def train(full):
    available.need_public("fully_shard")
    options = available.need("StateDictOptions")(full_state_dict=full, strict=False)
    training = Training.of(models.linears(32, 32, 32), parallel.fsdp2)
    state = available.need("get_model_state_dict")(training.model, options=options)
    del state["layers.0.weight"]
    loaded = available.need("set_model_state_dict")(training.model, state, options=options)
    missing = loaded.missing_keys
    assert missing == ["layers.0.weight"], f"the keys reported as missing are {missing}"
    return training.run()


@pytest.mark.parametrize(
    "full",
    [
        pytest.param(True, id="fsdp2-eager-full", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager-sharded"),
    ],
)
def test_loading_a_part(torchrun, full):
    assert_matches_reference(torchrun(train, full, nproc=torchrun.nproc))
