"""https://github.com/pytorch/pytorch/issues/113415

DDPOptimizer takes every attribute that the graph reads for a parameter, and this one is a module.
"""

import pytest
import torch
from torch import nn

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#113415",
    about="Compiling under DDP fails on a layer with a parametrization, such as a weight norm.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`.",
    also=["pytorch/pytorch#111279"],
    needs="ddp compile model",
    provided="with a parametrized layer",
    upstream=("open", "2026-12-26"),
    when="torch>=2.1,<2.3",
    match="'ParametrizedLinear' object has no attribute 'requires_grad'",
    in_logs={"match": r"'Parametrized\w+' object has no attribute 'requires_grad'"},
    seen_on="cpu",
)


def train(split_graph):
    def wrap(model):
        return torch.compile(parallel.ddp(model), backend="eager")

    torch._dynamo.config.optimize_ddp = split_graph
    model = models.linears(32, 32, 32)
    nn.utils.parametrize.register_parametrization(model.layers[0], "weight", nn.Tanh())
    return Training.of(model, wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-dynamo", marks=expect(BUG)),
        pytest.param(False, id="ddp-compile-dynamo-unsplit"),
    ],
)
def test_parametrization(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=torchrun.nproc))
