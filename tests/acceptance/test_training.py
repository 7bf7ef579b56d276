"""Each wrapper, precision, optimizer and compiler trains what one process would."""

import pytest

from fixtures import available, models, widths
from fixtures.gaps import assert_matches_reference
from fixtures.grid import build, cells
from fixtures.plans import optimizers, parallel, precisions
from fixtures.training import Training

pytestmark = pytest.mark.acceptance

# Cells of the grid that meet no known bug, so that each one measures its gaps.
CELLS = [
    "ddp-fp32-adamw-eager-own-even-real-plain",
    "fsdp1-mixed-adamw-eager-own-uneven-real-nosync",
    "fsdp2-bf16-adamw-eager-llama-uneven-real-resume",
    "fsdp2-hsdp-fp32-adamw-eager-own-even-real-clip",
    "tp-fp32-adamw-eager-own-even-real-plain",
    "fsdp2-tp-fp32-adamw-eager-own-even-real-plain",
    "fsdp1-fp32-offload-eager-own-even-real-clip",
    "fsdp2-fp32-offload-eager-own-even-real-clip",
]


@pytest.mark.parametrize("name", CELLS)
def test_wrapper(torchrun, name, tmp_path):
    job = cells.parse(name).recipe
    nproc = build.ranks(job, torchrun.nproc)
    assert_matches_reference(torchrun(build.train, job, tmp_path, nproc=nproc))


def train(precision=precisions.FP32, optimizer=optimizers.ADAMW, backend=None):
    """One shape of weight, as each costs a compilation."""
    if precision.float8 and not available.has_float8_kernels(precision.float8 == "rowwise"):
        pytest.skip("this device has no float8 matmul of this kind in this torch")
    if optimizer.kernels == "fused":
        available.need_fused_adamw()

    def wrap(model):
        if backend:
            model.layers[1].compile(backend=backend)
        return parallel.fsdp2(model, precision)

    size = widths.for_each_rank(64)
    options = {"optimizer": optimizer, "compiled": bool(backend), "quantized": True}
    return Training.of(
        models.around(models.FeedForward(size), size), wrap, precision, **options
    ).run()


def case(name, **recipe):
    return pytest.param(recipe, id=f"fsdp2-{name}")


@pytest.mark.parametrize(
    "recipe",
    [
        case("eager-float8", precision=precisions.FLOAT8),
        case("eager-float8-gather", precision=precisions.FLOAT8_GATHER),
        case("eager-float8-rowwise", precision=precisions.FLOAT8_ROWWISE),
        case("eager-foreach", optimizer=optimizers.FOREACH),
        case("eager-fused", optimizer=optimizers.FUSED),
        case("eager-adamw8bit", optimizer=optimizers.ADAMW_8BIT),
        case("eager-adamw4bit", optimizer=optimizers.ADAMW_4BIT),
        case("eager-adamwfp8", optimizer=optimizers.ADAMW_FP8),
        case("compile-inductor", backend="inductor"),
        case("compile-inductor-float8", precision=precisions.FLOAT8, backend="inductor"),
    ],
)
def test_kernels(torchrun, recipe):
    assert_matches_reference(torchrun(train, nproc=torchrun.nproc, **recipe))
