"""Loading a full state dict silently reports no missing keys, though a weight is missing.

https://github.com/pytorch/pytorch/issues/153350

With `full_state_dict=True`, `set_model_state_dict` first fills the gaps from the model itself.

Workaround: compare the keys yourself, or load a sharded state dict.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training

BUG = pytest.mark.known_bug(
    "pytorch/pytorch#153350",
    when="torch>=2.6",
    match=r"AssertionError: assert \[\] == \['layers\.0\.weight'\]",
    seen_on="cpu",
    needs="fsdp2 resume",
    provided="from a full state dict that lacks a weight",
    upstream=("open", "2026-12-26"),
    in_logs=[],
)


def train(full):
    available.need_public("fully_shard")
    options = available.need("StateDictOptions")(full_state_dict=full, strict=False)
    training = Training.of(models.linears(32, 32, 32), parallel.fsdp2)
    state = available.need("get_model_state_dict")(training.model, options=options)
    del state["layers.0.weight"]
    loaded = available.need("set_model_state_dict")(training.model, state, options=options)
    missing = loaded.missing_keys
    assert missing == ["layers.0.weight"]
    return training.run()


@pytest.mark.parametrize(
    "full",
    [
        pytest.param(True, id="fsdp2-eager-full", marks=BUG),
        pytest.param(False, id="fsdp2-eager-sharded"),
    ],
)
def test_loading_a_part(torchrun, full):
    assert_matches_reference(torchrun(train, full, nproc=torchrun.nproc))
