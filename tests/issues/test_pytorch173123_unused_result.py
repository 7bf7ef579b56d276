"""https://github.com/pytorch/pytorch/issues/173123

Autograd makes up a plain tensor of zeros for it, where AOTAutograd expects a DTensor.
"""

import pytest

from fixtures import models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#173123",
    about="Backward fails if a compiled function returns a DTensor that the loss does not use.",
    workaround="detach the unused result inside the function.",
    also=["pytorch/pytorch#172556"],
    needs="tp compile model",
    provided="if the loss leaves a returned DTensor unused",
    upstream=("open", "2026-12-26"),
    when="torch>=2.5",
    match=r"(?s)guessed its\s+metadata incorrectly.*DTensor|Expected a DTensor tangent"
    r"|Got grad_output types: \[<class '[\w.]*DTensor'>, <class 'torch\.Tensor'>\]",
    in_logs={
        "match": r"expected type: <class '[\w.]*DTensor'>\s+Runtime metadata: None"
        "|Expected a DTensor tangent"
    },
    seen_on="cpu",
)


class FirstOnly(wiring.Pair):
    def forward(self, hidden):
        used, _ = self.inner(self.first(hidden))
        return self.second(used)


def train(detach):
    def both(hidden):
        return hidden.tanh(), (hidden.detach() if detach else hidden) * 2

    def wrap(model):
        return wiring.compile_inner(
            tensor_parallel.pair(model, use_local_output=False), "aot_eager"
        )

    return Training.of(models.around(FirstOnly(both)), wrap, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    "detach",
    [
        pytest.param(False, id="tp-compile-aot", marks=expect(BUG)),
        pytest.param(True, id="tp-compile-aot-detached"),
    ],
)
def test_two_results(torchrun, detach):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, detach, nproc=nproc))
