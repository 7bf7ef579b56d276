"""https://github.com/pytorch/pytorch/issues/183024

The receiving stage asks for a gradient for every input.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import multirank
from fixtures.models import wiring
from fixtures.plans import parallel, pipeline
from multirank.bugs.marker import Bug, expect
from multirank.standins import needed

BUG = Bug(
    "pytorch/pytorch#183024",
    about="A pipeline cannot pass a tensor of integers from one stage to the next in training.",
    workaround="give the integers to the later stage as a keyword of `step`.",
    needs="pipeline",
    provided="if a stage passes integers on",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.6,<2.12",
    match="only Tensors of floating point dtype can require gradients",
    in_logs={"where": "pipelining"},
    seen_on="cpu",
)
IN_BACKWARD = BUG.but(
    when="torch>=2.12,<2.13",
    match=r"\[1\] for chunk 0 has gradients None",
    in_logs={"where": "pipelining", "sure": False},  # pytorch#152827 has these words too
)


class Stage(wiring.Pair):
    def forward(self, hidden, mask=None):
        if mask is None:
            return self.first(hidden), (hidden > 0).to(self.inner)
        return self.second(hidden * mask)


def train(dtype):
    torch.manual_seed(0)
    whole, mine = (Stage(dtype).to(multirank.device()) for _ in range(2))
    mine.load_state_dict(whole.state_dict())
    data, loss = torch.randn(4, 32, device=multirank.device()), nn.functional.mse_loss
    loss(whole(*whole(data)), data).backward()
    mine.register_forward_hook(differentiable)
    schedule = pipeline.schedule(mine, parallel.mesh(), "ScheduleGPipe", 2, loss)
    needed.by("pipeline")
    schedule.step(data) if dist.get_rank() == 0 else schedule.step(target=data)
    name = ("first.weight", "second.weight")[dist.get_rank()]
    torch.testing.assert_close(mine.get_parameter(name).grad, whole.get_parameter(name).grad)


def differentiable(_, __, result):
    for tensor in result if isinstance(result, tuple) else ():
        tensor.requires_grad_(tensor.is_floating_point()) if tensor.is_leaf else None


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(
            torch.int64, id="pipeline-gpipe-eager-integers", marks=expect(BUG, IN_BACKWARD)
        ),
        pytest.param(torch.float32, id="pipeline-gpipe-eager"),
    ],
)
def test_a_mask_between_stages(torchrun, dtype):
    torchrun(train, dtype, nproc=2)
