"""The oracle is proven by planting faults in runs that otherwise pass."""

import pytest
import torch

from fixtures import available, models
from fixtures.faults import (
    LAYER,
    NORM,
    around_backward,
    decay_dropped,
    five_percent_in_a_norm,
    five_percent_too_large,
    never_updated,
    one_rank_dropped,
    overwritten_before_the_step,
    replicas_drift,
    rounds_to_nearest,
    state_lost_on_resume,
    summed,
    with_fault,
    wrong_float8_scale,
)
from fixtures.gaps import Gap, Measured, Mismatch, assert_matches_reference
from fixtures.grid import build, cells
from fixtures.grid.axes import AXES
from fixtures.plans import optimizers, parallel, precisions
from fixtures.training import Training
from multirank.oracle import compare

PRECISIONS = [value.id for value in AXES["precision"]]


def cell_with(*values):
    cell = cells.PLAIN
    for value in values:
        cell = cell.with_value(value)
    return cell.recipe


def at(precision, *values):
    """The quick run plants each fault in bf16 alone."""
    return pytest.param(*values, marks=[pytest.mark.slow] * (precision != "bf16"))


@pytest.mark.parametrize("precision", [at(p, p) for p in PRECISIONS])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (summed, r"step 1: the gradient of .* \(it is 2.0\d times the reference\)"),
        (one_rank_dropped, "step 1: the gradient of "),
        (five_percent_too_large, rf"step 1: the gradient .*of {LAYER} .* 1.05 times .*; 1 off"),
        (five_percent_in_a_norm, rf"step 1: the gradient .*of {NORM} .* 1.05 times .*; 1 off"),
        (overwritten_before_the_step, f"step 1: the value before the step of {LAYER} .*; 1 off"),
        (decay_dropped, "step 1: the update of "),
        (never_updated, rf"step 1: the update of {LAYER} .* 0.00 times"),
        (state_lost_on_resume, "step 3: the resumed value of step of .* missing"),
    ],
)
def test_a_planted_fault_is_caught_and_named(torchrun, tmp_path, fault, message, precision):
    cell = cell_with("fsdp2", precision, "resume" if fault is state_lost_on_resume else "plain")
    with pytest.raises(Mismatch, match=message):
        assert_matches_reference(torchrun(with_fault, fault, cell, tmp_path))


@pytest.mark.parametrize(
    ("fault", "values", "message"),
    [
        *(
            (wrong_float8_scale, ("fsdp2", precision), "step 1: the (loss|gradient)")
            for precision in PRECISIONS
            if "float8" in precision
        ),
        (replicas_drift, ("ddp",), f"step 2: the replica of {LAYER} .* on rank 1"),
        (rounds_to_nearest, ("ddp", "bf16", "sr"), "step 1: the rounding of "),
    ],
)
@pytest.mark.slow
def test_a_fault_of_one_feature_is_caught(torchrun, tmp_path, fault, values, message):
    with pytest.raises(Mismatch, match=message):
        assert_matches_reference(torchrun(with_fault, fault, cell_with(*values), tmp_path))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_five_percent_shows_through_the_noise_of_a_split_matmul(torchrun, tmp_path, seed):
    """TP rounds partial sums, which flips float8 codes: the noisiest of the cells."""
    cell = cell_with("tp", "float8")
    runs = torchrun(with_fault, five_percent_too_large, cell, tmp_path, seed)
    with pytest.raises(Mismatch, match=rf"step 1: the gradient scale of {LAYER} .*; 1 off"):
        assert_matches_reference(runs)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_five_percent_in_a_norm_shows_there_too_with_more_tokens(torchrun, tmp_path, seed):
    runs = torchrun(with_fault, five_percent_in_a_norm, cell_with("tp", "float8"), tmp_path, seed)
    with pytest.raises(Mismatch, match=f"the gradient scale of {NORM} .*; 1 off"):
        assert_matches_reference(runs)


def wrapped_wrongly(fault, cell, folder):
    fsdp2 = build.parallel.fsdp2

    def scrambled(model, *args):
        weight = model.get_parameter(LAYER)
        weight = getattr(weight, "_tensor", weight)  # inside one that is gathered in float8
        weight.data = weight.data.flip(0)
        return fsdp2(model, *args)

    def narrowed(model, *_):
        policy = available.need("MixedPrecisionPolicy")(torch.bfloat16, torch.bfloat16)
        return fsdp2(model, mp_policy=policy)

    build.parallel.fsdp2 = {"scrambled": scrambled, "narrowed": narrowed}[fault]
    return build.train(cell, folder)


@pytest.mark.parametrize(
    ("fault", "precision", "message"),
    [
        *(at(p, "scrambled", p, f"step 1: the wrapped value of {LAYER} ") for p in PRECISIONS),
        ("narrowed", "mixed", r"the reduction of .* \(it was done in torch.bfloat16\)"),
    ],
)
def test_a_fault_of_the_wrapper_is_caught(torchrun, tmp_path, fault, precision, message):
    runs = torchrun(wrapped_wrongly, fault, cell_with("fsdp2", precision), tmp_path)
    with pytest.raises(Mismatch, match=message):
        assert_matches_reference(runs)


class StackedExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.eye(32).repeat(2, 1, 1))

    def forward(self, hidden):
        return sum(hidden @ weight for weight in self.weights)


def test_experts_that_float8_passed_over_are_caught(torchrun):
    def train():
        return Training.of(models.around(StackedExperts()), parallel.ddp, precisions.FLOAT8).run()

    with pytest.raises(Mismatch, match=r"experts in layers.1.weights were not converted to float8"):
        assert_matches_reference(torchrun(train))


def test_adapters_too_small_to_quantize_are_no_fault(torchrun):
    def train():
        model = models.linears(128, 128, 4, 128)
        model.layers[0].requires_grad_(False)
        return Training.of(model, parallel.ddp, optimizer=optimizers.ADAMW_8BIT).run()

    assert_matches_reference(torchrun(train))


def test_noise_on_both_sides_is_no_wrong_scale():
    generator = torch.Generator().manual_seed(0)
    exact, ours, theirs = torch.randn(3, 128, 128, generator=generator)
    exact[5] = ours[5] = theirs[5] = 0
    found, expected = exact + ours * 0.15, exact + theirs * 0.15
    assert compare.scale(found, expected) < 0.985
    for factor in (1, 1.05, 0.5):
        gaps = compare.gradients(1, {"w": found * factor}, {"w": expected})
        (scale,) = (gap for gap in gaps if gap.kind == "gradient scale")
        assert scale.size == pytest.approx(abs(factor - 1), abs=0.005)


def switched_off(feature, cell, folder):
    """Off in the reference too, so that the numbers agree and only the feature's check can tell."""
    if feature == "float8":
        precisions.Precision.apply = lambda self, model: model.to(self.stored)
    elif feature == "gather":
        config = precisions.Precision._float8_config
        precisions.Precision._float8_config = lambda self: config(precisions.FLOAT8)
    elif feature == "quantized":
        optimizers.Optimizer.build = lambda self, p: plain_adamw(p)
    elif feature == "sharded":
        build.parallel.fsdp2 = lambda model, *_: build.parallel.ddp(model)
    elif feature == "compiled":
        torch.compile = lambda model, **_: model
    else:
        return with_fault(lambda t: around_backward(t, torch._dynamo.reset), cell, folder)
    return build.train(cell, folder)


def plain_adamw(parameters):
    optimizer = torch.optim.AdamW(parameters, **optimizers.SETTINGS)
    optimizer.block_size = 256
    return optimizer


@pytest.mark.parametrize(
    ("feature", "values", "message"),
    [
        ("float8", ("float8",), "was not swapped to float8"),
        ("float8", ("float8-rowwise",), "was not swapped to float8"),
        ("gather", ("fsdp2", "float8-gather"), "is not gathered in float8"),
        ("quantized", ("adamw8bit",), "is not quantized"),
        ("sharded", ("fsdp2",), "holds every parameter whole"),
        ("compiled", ("compile-whole",), "no graph was compiled for the model"),
        ("cached", ("compile-block",), "compiled again on every step"),
    ],
)
def test_a_feature_that_is_silently_off_is_caught(torchrun, tmp_path, feature, values, message):
    with pytest.raises(Mismatch, match=f"a feature was off .*{message}"):
        assert_matches_reference(torchrun(switched_off, feature, cell_with(*values), tmp_path))


def test_nan_and_nothing_at_all_are_mismatches():
    with pytest.raises(Mismatch, match="off by nan"):
        assert_matches_reference([Measured("fp32", 3, [Gap(1, "loss", "the model", float("nan"))])])
    with pytest.raises(Mismatch, match="nothing was compared"):
        assert_matches_reference([Measured("fp32", 3)])


def test_an_exact_mean_of_two_bf16_gradients_is_no_narrow_reduction():
    exact = 1 + torch.rand(2, 64, generator=torch.Generator().manual_seed(0))
    rounded = exact.bfloat16()
    found = {"wide": rounded.float().mean(0), "narrow": rounded.mean(0).float()}
    gaps = compare.reductions(1, found, dict.fromkeys(found, exact.mean(0)), in_bf16=found)
    assert [gap.name for gap in gaps if gap.size] == ["narrow"]
