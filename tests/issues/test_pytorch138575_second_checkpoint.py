"""https://github.com/pytorch/pytorch/issues/138575

Loading restores each object, and then puts its loaded state in its place in the caller's dict.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#138575",
    about="After resuming, later checkpoints silently keep the step and schedule that were loaded.",
    workaround="give `dcp.load` a copy of the dict of objects.",
    also=["pytorch/torchtitan#647"],
    needs="resume",
    provided="if one dict of `Stateful` objects is loaded and later saved",
    upstream=("closed", "2026-12-31", "a pull request"),
    when="torch>=2.4,<2.6",
    match="AssertionError: the checkpoint of step 3 has step 1",
    in_logs=[],
    seen_on="cpu",
)


class Progress:
    step = 0

    def state_dict(self):
        return {"step": torch.tensor(self.step)}

    def load_state_dict(self, state):
        self.step = int(state["step"])


def train(same_dict, folder):
    load = available.need("load", "torch.distributed.checkpoint")
    training = Training.of(models.linears(32, 32), parallel.ddp)
    progress = Progress()
    objects = {"progress": progress}
    for step in (1, 2, 3):
        training.step()
        progress.step = step
        dcp.save(objects, storage_writer=dcp.FileSystemWriter(folder / str(step)))
        if step == 1:
            reader = dcp.FileSystemReader(folder / "1")
            load(objects if same_dict else dict(objects), storage_reader=reader)
    last = Progress()
    load({"progress": last}, storage_reader=dcp.FileSystemReader(folder / "3"))
    assert last.step == 3, f"the checkpoint of step 3 has step {last.step}"
    return training.run()


@pytest.mark.parametrize(
    "same_dict",
    [
        pytest.param(True, id="ddp-eager-same", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-copied"),
    ],
)
def test_saving_again(torchrun, same_dict, tmp_path):
    assert_matches_reference(torchrun(train, same_dict, tmp_path, nproc=torchrun.nproc))
