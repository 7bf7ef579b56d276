"""https://github.com/pytorch/pytorch/issues/184980

The view is an `AsyncCollectiveTensor` too, so AOTAutograd expects one as its gradient. The fix of
this brought pytorch/pytorch#191113.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#184980",
    about="Backward fails if a compiled function returns a view of a tensor that TP is still "
    "reducing.",
    workaround="do any eager operation on the tensor before the compiled code gets it, such as "
    "`clone()`.",
    needs="tp compile block",
    provided="if a view of the input is returned",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.5",
    match=r"(?i)expected (type: .*|grad_output types: .*|a )AsyncCollectiveTensor",
    in_logs={
        "match": r"(?i)expected (type: (<class ')?[\w.]*|grad_output types: [^\]]*|a )"
        "AsyncCollectiveTensor"
    },
    seen_on="cpu",
)
LOST = bugs.PENDING_INPUT.but(
    mismatch={"step": 1, "kind": "gradient", "tensor": r"layers\.0\.weight", "count": 3}
)


class Viewing(wiring.Pair):
    settle = False

    def forward(self, hidden):
        pending = self.second(self.first(hidden))
        view, other = self.inner(pending.clone() if self.settle else pending)
        return view.flatten(-2) + other + hidden


def train(settle):
    def wrap(model):
        model.layers[1].settle = settle
        return wiring.compile_inner(tensor_parallel.pair(model), "aot_eager")

    block = Viewing(lambda hidden: (hidden.view(2, 32, 4, 8), hidden.tanh()))
    return Training.of(models.around(block), wrap, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    "settle",
    [
        pytest.param(False, id="tp-compile-aot", marks=expect(BUG, LOST)),
        pytest.param(True, id="tp-compile-aot-settled"),
    ],
)
def test_view_as_a_result(torchrun, settle):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, settle, nproc=nproc))
