"""https://github.com/meta-pytorch/torchtune/issues/2682

`PrepareFloat8ModuleInput` casts an attention layer's input to float8. A graph break inside that
layer makes the float8 tensor leave a graph, so AOTAutograd expects a float8 gradient for it, and
gets a plain one.
"""

import pytest

from fixtures import available, bugs, gaps, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import tensor_parallel
from fixtures.plans.precisions import BF16, FLOAT8
from fixtures.reference import Reference
from fixtures.training import Training
from multirank.bugs.marker import expect

pytestmark = pytest.mark.acceptance

BUG = bugs.FLOAT8_LEAVING_A_GRAPH


def train(backend, precision=FLOAT8, graph_break=True, sequence=True):
    available.need("convert_to_float8_training")  # without it, no control has a bug to stand beside
    if backend == "inductor":
        available.need_float8_in_triton()
    size, length = widths.for_each_rank(64), widths.for_each_rank(16)
    model = precision.apply(models.transformer(size, size, layers=1, graph_break=graph_break))
    reference = Reference(model, precision)
    tensor_parallel.apply(model, precision, sequence=sequence)
    # Ends the embedding's collective here: a pending one would meet pytorch/pytorch#191113.
    model.model.embed_tokens.register_forward_hook(lambda _, __, hidden: hidden.clone())
    if backend:
        models.compile_blocks(model, backend)
    return Training(model, reference, split=Split(), length=length, compiled=bool(backend)).run()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param("aot_eager", {}, id="tp-float8-compile-aot", marks=expect(*BUG)),
        pytest.param(
            "aot_eager", {"sequence": False}, id="tp-float8-compile-aot-nosp", marks=expect(*BUG)
        ),
        pytest.param("inductor", {}, id="tp-float8-compile-inductor", marks=expect(*BUG)),
        # The controls, each with one ingredient taken away.
        pytest.param(None, {}, id="tp-float8-eager", marks=expect(bugs.UNKNOWN_WRAPPER_IN_FLOAT8)),
        pytest.param("aot_eager", {"graph_break": False}, id="tp-float8-compile-aot-nobreak"),
        pytest.param("aot_eager", {"precision": BF16}, id="tp-bf16-compile-aot"),
    ],
)
def test_graph_break_in_attention(torchrun, backend, options):
    ranks = gaps.gather(torchrun, train, backend, nproc=torchrun.nproc, **options)
    assert_matches_reference(ranks)
