"""https://github.com/pytorch/pytorch/issues/153842

Loading writes a dict's integer keys back as text, so each milestone is then there twice.
"""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#153842",
    about="A checkpoint of a `MultiStepLR` can be loaded, but the next one cannot be saved.",
    workaround="after loading, turn the keys of `milestones` back into integers.",
    needs="resume",
    provided="with `MultiStepLR`",
    upstream=("open", "2026-12-26"),
    when="torch>=2.4",
    match=r"duplicated flatten key \S+milestones",
    seen_on="cpu",
)


def train(milestones, folder):
    available.need_argument(available.need("load", dcp.__name__), "checkpoint_id")
    training = Training.of(models.linears(32, 32, 32), parallel.fsdp2)
    schedulers = torch.optim.lr_scheduler
    kind = partial(schedulers.MultiStepLR, milestones=[25]) if milestones else schedulers.ConstantLR
    scheduler, resumed = (kind(torch.optim.SGD(training.model.parameters(), 1)) for _ in range(2))
    scheduler.last_epoch = 7
    dcp.save({"scheduler": scheduler}, checkpoint_id=folder / "first")
    dcp.load({"scheduler": resumed}, checkpoint_id=folder / "first")
    dcp.save({"scheduler": resumed}, checkpoint_id=folder / "second")
    assert resumed.state_dict() == scheduler.state_dict()
    return training.run()


@pytest.mark.parametrize(
    "milestones",
    [
        pytest.param(True, id="fsdp2-eager-milestones", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager-constant"),
    ],
)
def test_saving_after_loading(torchrun, milestones, tmp_path):
    assert_matches_reference(torchrun(train, milestones, tmp_path, nproc=torchrun.nproc))
