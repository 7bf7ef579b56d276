"""https://github.com/pytorch/pytorch/issues/174692

FSDP2 finds no tensor in the result, so its backward hooks never run and the shards get no
gradient.
"""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from fixtures import models
from fixtures.batches import Batch
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#174692",
    about="Under FSDP2, a model that returns a dataclass silently does not train.",
    workaround="return a dict, or register the class as a pytree node.",
    needs="fsdp2",
    provided="if the model returns a dataclass",
    upstream=("closed", "2026-12-26", "a pull request"),
    when="torch>=2.4,<2.12",
    match="AssertionError: 0 of 2 parameters got a gradient",
    in_logs=[],
    seen_on="cpu",
)
CRASH = BUG.but(when="torch>=2.3,<2.4", match="'Result' object has no attribute 'requires_grad'")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor


def train(is_dataclass):
    kind = Result if is_dataclass else dict
    model = models.linears(32, 32, 32)
    model.register_forward_hook(lambda _, __, logits: kind(logits=logits))
    parallel.need_fully_shard()(model, mesh=parallel.mesh())
    sharded = list(model.parameters())
    result = model(Batch.make(32, 16, 0, 0, dist.get_rank(), 0).inputs)
    (result["logits"] if kind is dict else result.logits).sum().backward()
    with_a_gradient = sum(parameter.grad is not None for parameter in sharded)
    assert with_a_gradient == 2, f"{with_a_gradient} of 2 parameters got a gradient"


@pytest.mark.parametrize(
    "is_dataclass",
    [
        pytest.param(True, id="fsdp2-eager-dataclass", marks=expect(BUG, CRASH)),
        pytest.param(False, id="fsdp2-eager-dict"),
    ],
)
def test_the_kind_of_result(torchrun, is_dataclass):
    torchrun(train, is_dataclass, nproc=torchrun.nproc)
