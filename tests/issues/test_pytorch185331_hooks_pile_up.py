"""https://github.com/pytorch/pytorch/issues/185331

The input is the stage's receive buffer itself, which lives on with its hooks.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import pipeline
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#185331",
    about="A gradient hook on the input of a pipeline's stage silently fires again in every later "
    "step.",
    workaround="clone the input, and put the hook on the clone.",
    needs="pipeline",
    provided="with a hook on a stage's input",
    upstream=("open", "2026-12-26"),
    when="torch>=2.6,<2.15",
    match="AssertionError: the hook fired 4 times, then 6",
    in_logs=[],
    seen_on="cpu",
)


def train(cloned):
    training, calls = pipeline.training(models.linears(32, 32, 32)), []

    def hooked(_, inputs):
        hidden = inputs[0].clone() if cloned else inputs[0]
        if hidden.requires_grad:
            hidden.register_hook(calls.append)
        return hidden

    training.model.register_forward_pre_hook(hooked)
    training.step()
    counts = []
    for _ in range(2):
        calls.clear()
        training.step()
        counts.append(len(calls))
    in_step_two, in_step_three = counts
    assert in_step_three == in_step_two, f"the hook fired {in_step_two} times, then {in_step_three}"
    return training.run()


@pytest.mark.parametrize(
    "cloned",
    [
        pytest.param(False, id="pipeline-gpipe-eager", marks=expect(BUG)),
        pytest.param(True, id="pipeline-gpipe-eager-cloned"),
    ],
)
def test_a_hook_on_the_input(torchrun, cloned):
    assert_matches_reference(torchrun(train, cloned, nproc=2))
