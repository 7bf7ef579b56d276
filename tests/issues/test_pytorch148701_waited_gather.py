"""https://github.com/pytorch/pytorch/issues/148701

`wait_tensor` has no derivative, and AOTAutograd traces a backward in which nothing passes through
it. Each rank takes its own rows back, so the gather should change nothing.
"""

import pytest
import torch
import torch.distributed as dist

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#148701",
    about="A compiled function silently loses the gradient of a differentiable all-gather that it "
    "waits for.",
    workaround="leave `wait_tensor` out under torch.compile.",
    needs="ddp compile model",
    provided="with `all_gather_tensor_autograd` and `wait_tensor`",
    upstream=("open", "2026-12-31"),
    when="torch>=2.4,<2.11",
    mismatch={"step": 1, "kind": "gradient", "factor": (0, 0), "count": 2},
    seen_on="cpu",
)


def train(waits):
    home = "torch.distributed._functional_collectives"
    gather = available.need("all_gather_tensor_autograd", home)
    wait, rank, count = available.need("wait_tensor", home), dist.get_rank(), dist.get_world_size()

    def through_all_ranks(hidden):
        everyones = gather(hidden, 0, dist.group.WORLD)
        return (wait(everyones) if waits else everyones).chunk(count)[rank].tanh()

    def wrap(model):
        model.layers[1].inner = through_all_ranks
        return parallel.ddp(wiring.compile_inner(model, "aot_eager"))

    torch._dynamo.config.optimize_ddp = False  # or pytorch/pytorch#104674 gets there first
    return Training.of(models.around(wiring.Pair()), wrap, compiled=True).run()


@pytest.mark.parametrize(
    "waits",
    [
        pytest.param(True, id="ddp-compile-aot", marks=expect(BUG)),
        pytest.param(False, id="ddp-compile-aot-unwaited"),
    ],
)
def test_gathered_activations(torchrun, waits):
    assert_matches_reference(torchrun(train, waits, nproc=torchrun.nproc))
