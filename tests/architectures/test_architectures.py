"""Each causal language model that the installed transformers registers trains as on one process.

docs/what-is-tested.md says how they are made small, and which of them a run takes.
"""

from pathlib import Path

import pytest

from fixtures import architectures, bugs
from fixtures.gaps import assert_matches_reference
from fixtures.models import pretrained
from multirank.bugs.marker import expect
from multirank.recipe import Recipe

FOR_THE_FAMILIES = ("ddp-eager", "fsdp2-float8-eager", "fsdp2-compile-block-aot")
FOR_A_PLAN = {"tp": "tp-eager", "ep": "tp-experts-eager"}


def test_model(torchrun, model_type, recipe, tmp_path):
    ranks = torchrun(architectures.train, model_type, recipe, tmp_path, nproc=torchrun.nproc)
    assert_matches_reference(ranks)


def pytest_generate_tests(metafunc):
    everything = takes_all(metafunc.config)
    chosen = [name for name in pretrained.registered() if everything or name in pretrained.FAMILIES]
    cases = [case(name, recipe) for name in chosen for recipe in recipes_of(name)]
    missing = pytest.param("", "", id="eager", marks=pytest.mark.skip(reason="needs transformers"))
    metafunc.parametrize(("model_type", "recipe"), cases or [missing])


def takes_all(config):
    """If the option says so, or if this folder was named without the rest of the suite."""
    if config.option.multirank_architectures:
        return config.option.multirank_architectures == "all"
    here = Path(__file__).parent
    named = [config.invocation_params.dir / word.partition("::")[0] for word in config.args]
    return any(path.is_relative_to(here) for path in named) and here.parent / "issues" not in named


def recipes_of(model_type):
    yield "fsdp2-eager"
    yield from (FOR_A_PLAN[plan] for plan in FOR_A_PLAN if plan in pretrained.plans(model_type))
    for recipe in FOR_THE_FAMILIES if model_type in pretrained.FAMILIES else ():
        if (model_type, recipe) != ("gpt2", "fsdp2-float8-eager"):  # it has no nn.Linear to convert
            yield recipe


def case(model_type, recipe):
    is_moe = "ep" in pretrained.plans(model_type) or "moe" in model_type or model_type == "mixtral"
    name = "-".join([recipe, *["moe"] * is_moe, model_type])
    job = Recipe.parse(recipe)
    return pytest.param(model_type, job, id=name, marks=expect(*bugs.of_model(model_type, job)))
