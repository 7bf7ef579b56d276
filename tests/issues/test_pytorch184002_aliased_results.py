"""https://github.com/pytorch/pytorch/issues/184002

AOTAutograd rebuilds the slice outside the graph with `as_strided`, which DTensor lacks.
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
    "pytorch/pytorch#184002",
    about="A compiled function cannot return a DTensor together with a slice of it.",
    workaround="clone the slice.",
    needs="tp compile model",
    provided="if a DTensor is returned with a slice of it",
    upstream=("open", "2026-12-26"),
    when="torch>=2.9",
    match=r"as_strided not supported with DTensor|aten\.as_strided\.default does not have a "
    r"sharding",
    in_logs={"where": "^torch/_functorch/"},
    seen_on="cpu",
)


class Gated(wiring.Pair):
    def forward(self, hidden):
        whole, gate = self.inner(self.first(hidden))
        return self.second(whole * gate)


def train(clone):
    def with_slice(hidden):
        whole = hidden + 1
        return whole, whole[:, :1].clone() if clone else whole[:, :1]

    def wrap(model):
        return wiring.compile_inner(
            tensor_parallel.pair(model, use_local_output=False), "aot_eager"
        )

    return Training.of(models.around(Gated(with_slice)), wrap, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    "clone",
    [
        pytest.param(False, id="tp-compile-aot", marks=expect(BUG)),
        pytest.param(True, id="tp-compile-aot-cloned"),
    ],
)
def test_slice_as_a_result(torchrun, clone):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, clone, nproc=nproc))
