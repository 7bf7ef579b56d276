"""https://github.com/pytorch/pytorch/issues/152827

The input gets no gradient, and the stage has nothing to send back.
"""

import pytest
import torch

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import pipeline
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#152827",
    about="A pipeline fails in backward if a stage's result does not depend on its input.",
    workaround="add the input times zero.",
    needs="pipeline",
    provided="if a stage leaves an input unused",
    upstream=("open", "2026-12-26"),
    when="torch>=2.6,<2.12",
    match="has gradients None and is expecting to send gradients",
    in_logs={"sure": False},  # pytorch#183024 has these words too
    seen_on="cpu",
)
WHILE_INFERRING_SHAPES = BUG.but(
    when="torch>=2.12,<2.13",
    match="Tensors.* appears to not have been used in the graph",
    where="pipelining",
    in_logs={},
)


class Constant(wiring.Pair):
    def forward(self, hidden):
        return self.second(torch.tanh(self.first(torch.ones_like(hidden) + self.inner(hidden))))


def train(used):
    model = models.around(Constant((lambda hidden: 0 * hidden) if used else torch.zeros_like))
    model.layers[0].weight.requires_grad_(False)  # it would get None, or else zeros
    model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.requires_grad_())
    return pipeline.training(model).run()


@pytest.mark.parametrize(
    "used",
    [
        pytest.param(
            False, id="pipeline-gpipe-eager-unused", marks=expect(BUG, WHILE_INFERRING_SHAPES)
        ),
        pytest.param(True, id="pipeline-gpipe-eager"),
    ],
)
def test_a_stage_that_starts_afresh(torchrun, used):
    assert_matches_reference(torchrun(train, used, nproc=2))
