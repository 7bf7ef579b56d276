"""https://github.com/pytorch/pytorch/issues/172549

AOTAutograd sees two outputs where the graph has one local tensor, and its partitioner loses track
of it.
"""

import pytest

from fixtures import models, shards, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#172549",
    about="A compiled function cannot return a DTensor together with a detached alias of it.",
    workaround="clone the detached result.",
    needs="tp compile model",
    provided="if a DTensor is returned with a detached alias",
    upstream=("open", "2026-12-26"),
    when="torch>=2.5",
    match="was invalid, but is output",
    in_logs={"sure": False},
    seen_on="cpu",
)


class Logging(wiring.Pair):
    def forward(self, hidden):
        _, used = self.inner(self.first(hidden))
        return self.second(used)


def train(clone):
    def with_twin(hidden):
        if shards.is_dtensor(hidden):
            dtensor, local = type(hidden), hidden.to_local().tanh()
            hidden = dtensor.from_local(
                local, hidden.device_mesh, hidden.placements, run_check=False
            )
        else:
            hidden = hidden.tanh()
        return hidden.detach().clone() if clone else hidden.detach(), hidden

    def wrap(model):
        return wiring.compile_inner(
            tensor_parallel.pair(model, use_local_output=False), "aot_eager"
        )

    return Training.of(models.around(Logging(with_twin)), wrap, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    "clone",
    [
        pytest.param(False, id="tp-compile-aot", marks=expect(BUG)),
        pytest.param(True, id="tp-compile-aot-cloned"),
    ],
)
def test_alias_as_a_result(torchrun, clone):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, clone, nproc=nproc))
