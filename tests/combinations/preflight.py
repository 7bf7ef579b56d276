"""`multirank preflight` runs this file. A bare pytest does not collect it."""

import msgspec
import pytest
from known_bugs import RULES

from fixtures import available
from fixtures.gaps import assert_matches_reference
from fixtures.models import pretrained
from fixtures.plans import tensor_parallel
from fixtures.preflight import job, small, traits
from multirank.errors import BadInput
from multirank.failure import describe
from multirank.preflight import PLAN, QUESTION, Plan, Question


def test_preflight(torchrun, request, tmp_path):
    folder, plan = request.config.option.multirank_preflight, Plan()
    try:
        like = prepare(msgspec.json.decode((folder / QUESTION).read_bytes(), type=Question), plan)
    except BadInput as error:
        plan.bad_input = str(error)
        raise
    finally:
        (folder / PLAN).write_bytes(msgspec.json.encode(plan))
    for rule in RULES:
        if rule.applies_to(like.job.cell):
            request.applymarker(rule.mark)
    assert_matches_reference(torchrun(small.train, like, tmp_path, nproc=like.ranks))


def prepare(question, plan):
    """Fills in the plan as far as it gets, and skips with the reason if nothing can be trained."""
    asked = job.parse(question)
    real = sized(question.config, asked)
    plan.job, plan.refusals, plan.advice = str(real), [*real.refusals()], [*real.advice()]
    plan.words = [*asked.recipe.split("-"), "uneven" if traits.UNEVEN in real.traits else "even"]
    plan.words += ["tied"] * bool(real.model.config.tie_word_embeddings)
    plan.words += ["llama"] * (real.model.config.model_type == "llama")
    if plan.refusals:
        pytest.skip("the real sizes cannot work")
    if asked.tp > 1 and not tensor_parallel.fits(real.model):
        plan.advice = []  # it rests on which weights TP splits
        pytest.skip("the suite's TP plan is for Llama's layout, and this model has other parts")
    try:
        like = small.like(real)
        pretrained.try_alone(like.config)
    except Exception as error:
        pytest.skip(f"a small model of it does not train even on one process: {describe(error)}")
    plan.small = f"a small model on {like.ranks} ranks"
    plan.small += f", with {', '.join(sorted(like.traits))}" * bool(like.traits)
    plan.unmatched = sorted(real.traits - like.traits)
    if asked.cell.has("fsdp1"):
        plan.not_shown.append("where FSDP1 cuts each weight, which depends on how you wrap")
    if asked.replicas > 1 and like.job.replicas == 1:
        plan.not_shown.append("the replicas")
    if asked.cell.has("aot"):
        plan.not_shown.append("Inductor: add `inductor` to the recipe")
    return like


def sized(config, asked):
    auto = available.need("AutoConfig", "transformers")
    try:
        found = (
            auto.from_pretrained(config) if isinstance(config, str) else auto.for_model(**config)
        )
        return traits.Sized(found, asked)
    except Exception as error:
        cause = " ".join(str(error).split("\n")[:3])[:300]
        what = f"{config!r} is no file or folder, and no model" if isinstance(config, str) else ""
        raise BadInput(
            f"{what or 'the config is of no causal language model'} that this transformers can "
            f"build: {' '.join(cause.split())}"
        ) from None
