"""`multirank preflight --batch --length`: will it fit?"""

import json

import pytest

from fixtures import available
from fixtures.preflight import depth, fakes, memory, planning
from multirank import cli
from multirank.base.errors import BadInput
from multirank.preflight import answer, fit, job, trial
from multirank.preflight.plan import Plan

HIDDEN, INNER, VOCAB, LAYERS = 4096, 14336, 32000, 2
LLAMA = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "vocab_size": VOCAB,
    "max_position_embeddings": 8192,
}
GIB_IN_FP32 = 4 * HIDDEN * (2 * VOCAB + LAYERS * (4 * HIDDEN + 3 * INNER)) / 2**30


@pytest.fixture
def peaks(torchrun):
    available.need("AutoConfig", "transformers")

    def estimate(recipe, ranks, batch, length, config=LLAMA, **layout):
        plan = planning.plan(config, job.lay_out(recipe, ranks, **layout), fit.Load(batch, length))
        return plan.estimate(torchrun)

    return estimate


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((None, None, 80), "both --batch and --length"),
        ((1, None, None), "both --batch and --length"),
        ((0, 8, None), "--batch must be more than 0"),
        ((1, 8, float("nan")), "--gpu-memory must be more than 0"),
    ],
)
def test_half_a_question_gets_a_sentence(given, cause):
    with pytest.raises(BadInput, match=cause):
        fit.load(*given)


@pytest.mark.parametrize(
    ("most", "result", "is_near"),
    [
        (40, "nothing found", False),
        (75, "nothing found", True),
        (85, "would fail", True),
        (160, "would fail", False),
    ],
)
def test_the_largest_peak_decides_and_is_called_near(most, result, is_near):
    asked = job.lay_out("fsdp2", 8)
    found = [fit.Peak("one", {"weights": 1}), fit.Peak("another", {"weights": most})]
    plan, tried = Plan(str(asked), asked.recipe, True), trial.Trial(peaks=found)
    said = answer.worded(plan, tried, fit.Load(1, 8, 80))
    assert said["result"] == result
    assert ("near the limit" in said["text"]) == is_near


def test_a_length_beyond_a_learnt_table_of_positions_would_fail():
    available.need("AutoConfig", "transformers")
    plan = planning.plan(
        {"model_type": "gpt2", "n_layer": 2}, job.lay_out("ddp", 8), fit.Load(1, 2048)
    )
    assert plan.refusals == ["--length 2048 is beyond the model's 1024 positions"]


@pytest.mark.slow
def test_ddp_on_few_tokens_needs_what_arithmetic_says(peaks):
    (peak,) = peaks("ddp fused", 8, 1, 16)
    assert peak.parts["weights"] == pytest.approx(GIB_IN_FP32, rel=0.01)
    assert peak.parts["optimizer state"] == pytest.approx(2 * GIB_IN_FP32, rel=0.01)
    assert peak.total == pytest.approx(5 * GIB_IN_FP32, rel=0.01)  # gradients, and their buckets


@pytest.mark.slow
def test_quantized_state_is_sharded_and_takes_a_byte_a_number(peaks):
    (peak,) = peaks("fsdp2 bf16 adamw8bit", 32, 1, 16, tp=4)
    assert peak.parts["optimizer state"] == pytest.approx(2 * GIB_IN_FP32 / 4 / 32, rel=0.03)


@pytest.mark.slow
def test_activations_grow_with_the_tokens_and_not_with_their_square(peaks):
    config = LLAMA | {"use_cache": False, "attention_dropout": 0.1}
    short, long = (peaks("fsdp2 mixed", 8, 1, n, config)[0] for n in (16384, 32768))
    assert long.parts["activations"] / short.parts["activations"] == pytest.approx(2, rel=0.03)


@pytest.mark.slow
def test_gpipe_holds_every_micro_batch_and_1f1b_does_not(peaks):
    last = [peaks(f"{kind} bf16", 2, 8, 8192)[1].parts["activations"] for kind in ("gpipe", "1f1b")]
    assert last[0] > 1.4 * last[1]


@pytest.mark.slow
def test_a_job_that_does_not_fit_would_fail_even_if_no_small_one_can_be_built(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    words = ["fsdp2-mixed", "--world-size=8", "--tp=2", "--stages=2", "--json"]
    words += ["--batch=4", "--length=8192", "--gpu-memory=2"]
    assert cli.main(["preflight", str(tmp_path), *words]) == 1
    said = json.loads(capsys.readouterr().out)
    assert "does not fit in 2 GiB" in said["reasons"][0]
    assert [peak["ranks"] for peak in said["memory"]] == ["the first stage", "the last stage"]
    assert said["not_checked"]


@pytest.mark.parametrize(
    ("kinds", "depths"),
    [
        ("a" * 80, (4, 5)),
        ("a" * 6, (6,)),
        ("aaa" + "b" * 58, (8, 9)),
        ("aab" * 20 + "a", (7, 10)),
        ("a" * 30 + "bb", (32,)),
    ],
)
def test_only_layers_that_repeat_are_left_out(kinds, depths):
    assert depth.shallow(kinds) == depths


def test_a_peak_that_moves_with_depth_is_found():
    def measure(layers):
        loss, update = {"activations": 20 + layers}, {"activations": 2 * layers}
        return {
            (1, "forward", -1): depth.Usage(loss, loss),
            (2, "update", None): depth.Usage(update, update),
        }

    assert depth.peak("a" * 80, measure) == {"activations": 160}


def extended_and_whole(config, asked):
    fakes.keep_dtensor_planning_apart()
    step = memory._Step(config, asked, False, fit.Load(1, 4096))
    totals = [sum(usage.most.values()) for usage in step.profile(10).values()]
    return sum(depth.peak(step.kinds(), step.profile).values()), max(totals)


@pytest.mark.slow
def test_two_shallow_models_give_the_peak_of_the_whole(torchrun):
    config = available.need("AutoConfig", "transformers").for_model(
        **LLAMA | {"num_hidden_layers": 10, "vocab_size": 256000}
    )
    asked = job.lay_out("fsdp2 mixed recompute", 8, tp=2)
    extended, whole = torchrun.simulate(extended_and_whole, config, asked, world_size=8)
    assert extended == pytest.approx(whole, rel=1e-6)


@pytest.mark.parametrize(("weights", "fits"), [(10, None), (90, False)])
def test_activations_that_kernels_may_save_do_not_fail_a_job(weights, fits):
    peak = fit.Peak("each rank", {"weights": weights, "activations": 100})
    assert fit.judge([peak], 80, "it has kernels")[0] is fits


@pytest.mark.slow
def test_blocks_that_text_never_reaches_are_counted(peaks):
    available.need("Gemma3Config", "transformers")
    parts = {f"{part}_config": {"num_hidden_layers": 2} for part in ("text", "vision")}
    (peak,) = peaks("fsdp2 mixed", 8, 1, 128, {"model_type": "gemma3", **parts})
    assert peak.parts["weights"] > 262208 * 2304 * 2 / 2**30  # the gathered embedding, in bf16
