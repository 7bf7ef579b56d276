"""https://github.com/pytorch/pytorch/issues/118600

The layer's input leaves the graph as a replicated DTensor, so AOTAutograd expects a replicated
gradient for it. The one that comes is a partial sum, and nothing adds it up.
"""

import pytest

from fixtures import available, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import tensor_parallel
from fixtures.reference import Reference
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#118600",
    about="A graph break inside a tensor-parallel layer silently drops the other ranks' part of a "
    "gradient.",
    workaround="remove the graph break.",
    needs="tp compile break",
    upstream=("fixed", "2026-12-29"),
    when="torch>=2.3,<2.4",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"model\.embed_tokens\.weight",
        "factor": (0.6, 0.7),
    },
    seen_on="cpu",
)


def train(backend, graph_break):
    available.need("SequenceParallel")  # before it, no style takes an embedding
    model = models.transformer(128, 128, layers=1, graph_break=graph_break)
    reference = Reference(model)
    tensor_parallel.apply(model)
    # Ends the embedding's collective here: a pending one would meet pytorch/pytorch#191113.
    model.model.embed_tokens.register_forward_hook(lambda _, __, hidden: hidden.clone())
    models.compile_blocks(model, backend)
    return Training(model, reference, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    ("backend", "graph_break"),
    [
        pytest.param("aot_eager", True, id="tp-compile-aot", marks=expect(BUG)),
        pytest.param("aot_eager", False, id="tp-compile-aot-nobreak"),
        pytest.param("eager", True, id="tp-compile-dynamo"),
    ],
)
def test_gradient_across_a_break(torchrun, backend, graph_break):
    runs = torchrun(train, backend, graph_break, nproc=2)  # the signature is for two
    assert_matches_reference(runs)
