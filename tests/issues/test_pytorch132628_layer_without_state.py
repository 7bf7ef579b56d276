"""https://github.com/pytorch/pytorch/issues/132628

Loading looks up a state for every trainable weight, even with `strict=False`.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#132628",
    about="An optimizer's state cannot be loaded if some trainable weight has never had a "
    "gradient.",
    workaround="freeze the unused layer.",
    needs="resume",
    provided="with a layer that is never used",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.3,<2.10",
    match=r"KeyError: 'layers\.1\.second\.weight'",
    where="_split_optim_state_dict",
    in_logs={
        "match": "KeyError",
        "where": "_split_optim_state_dict",
        "sure": False,
        "hints": False,
    },
    seen_on="cpu",
)


class Half(wiring.Pair):
    def forward(self, hidden):
        return self.first(hidden)


def train(unused):
    model = models.around(Half() if unused else wiring.Pair())
    training = Training.of(model, parallel.fsdp2)
    training.step()
    saved = available.need("get_optimizer_state_dict")(model, training.stepper)
    load = available.need("set_optimizer_state_dict", "torch.distributed.checkpoint.state_dict")
    options = available.need("StateDictOptions")(strict=False)
    load(model, training.stepper, optim_state_dict=saved, options=options)
    return training.run()


@pytest.mark.parametrize(
    "unused",
    [
        pytest.param(True, id="fsdp2-eager-unused", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager"),
    ],
)
def test_loading_the_state(torchrun, unused):
    assert_matches_reference(torchrun(train, unused, nproc=torchrun.nproc))
