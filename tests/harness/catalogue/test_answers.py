"""Does my recipe have known bugs? `multirank bugs`, from the stored catalogue."""

import json
import os
import subprocess
import sys

import pytest
from support import MODEL_NAMES

from multirank import cli
from multirank.bugs import ranges
from multirank.catalogue.stored import StoredRuns
from multirank.results import families

OLD = "torch==2.7.1 torchao==0.11.0 transformers==4.53.2"
NEW = "torch==2.16.0 torchao==0.18.0 transformers==5.27.1"


@pytest.fixture
def ask(capsys):
    def run(*words):
        assert cli.main(["bugs", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def by_id(found):
    return {bug["id"]: bug["what_else"] for bug in found}


def test_a_recipe_lists_each_bug_within_it_and_what_else_that_needs(ask):
    found = by_id(ask("--recipe", "fsdp2 float8 adamw8bit compile", "--on", OLD)["bugs"])
    assert found["pytorch/ao#3314"] == ["when you resume"]
    assert found["pytorch/ao#3982"] == ["with the float8 all-gather", "on uneven shards"]
    assert not {"pytorch/ao#2586", "meta-pytorch/torchtune#2682", "pytorch/ao#4216"} & found.keys()


def test_those_that_need_nothing_more_come_first_and_dashes_serve_as_spaces(ask):
    answer = ask("--recipe", "FSDP2-float8,adamw8bit", "--on", NEW)
    assert (answer["bugs"][0]["id"], answer["bugs"][0]["what_else"]) == ("pytorch/ao#4216", [])
    assert answer == ask("--recipe", "fsdp2 float8 adamw8bit", "--on", NEW)


def standings(answer, package="torch"):
    return {one["versions"][package]: one["state"] for one in answer["releases"]}


def test_a_recipe_leads_with_the_releases_on_which_it_works_and_then_the_nearest_bugs(ask, capsys):
    question = ("--recipe", "fsdp2 float8", "--on", f"{NEW} accelerate==1.16.0")
    answer = ask(*question)
    states = standings(answer)
    assert (states["2.16.0"], states["2.7.1"]) == ("works", "works")
    assert states["2.1.0"] == "could not be tested"
    order = list(by_id(answer["bugs"]))
    assert order[0] == "pytorch/ao#3982"
    assert order.index("pytorch/pytorch#174829") < order.index("huggingface/accelerate#3520")
    cli.main(["bugs", *question])
    said = capsys.readouterr().out
    assert said.splitlines()[1].startswith("  works: torch ")
    assert all(bug["id"] in said for bug in answer["bugs"])
    assert len(said.splitlines()) < 60


def test_a_release_on_which_the_plain_job_fails_names_the_bug(ask):
    newest = ask("--recipe", "fsdp2 bf16 adamw8bit")["releases"][0]
    assert (newest["state"], newest["bugs"]) == ("fails", {"pytorch/ao#4216": []})


def test_a_bug_of_one_way_to_compile_is_not_blamed_on_every_way(ask):
    releases = ask("--recipe", "fsdp2 tp compile")["releases"]
    conditions = [one["bugs"].get("pytorch/torchtitan#534") for one in releases]
    assert {tuple(one) for one in conditions if one is not None} == {
        (
            "when the model is compiled as a whole",
            "if its graph breaks, as with FSDP2, checkpointing or routing to experts",
        )
    }
    assert "works" in {one["state"] for one in releases}


def test_a_model_has_its_own_bugs_and_not_those_of_others(ask):
    question = ("--recipe", "tp", "--model", "Qwen/Qwen3-8B")
    states = standings(ask(*question), "transformers")
    assert (states["5.27.1"], states["4.57.3"]) == ("works", "fails")
    bug = "unreported/plan-unreduced-gradient"
    assert by_id(ask(*question, "--on", "transformers==4.57.3")["bugs"])[bug] == []
    assert bug not in by_id(ask(*question, "--on", NEW)["bugs"])
    assert list(by_id(ask("--model", "qwen3", "--all")["bugs"])) == [bug]


def test_a_models_config_names_it(ask, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text"}')
    assert ask("--model", str(tmp_path))["models"] == ["gemma3", "gemma3_text"]


@pytest.fixture(scope="module")
def architectures():
    return StoredRuns().architectures()


@pytest.mark.parametrize(("name", "family"), MODEL_NAMES.items())
def test_a_models_name_as_people_write_it(architectures, name, family):
    assert families.find(name, architectures)[0] == family


def test_a_move_fixes_brings_and_leaves(ask):
    answer = ask("--on", OLD, "--to", NEW)
    assert "pytorch/ao#2586" in by_id(answer["fixes"])
    assert "pytorch/ao#4216" in by_id(answer["brings"])
    assert "pytorch/ao#3982" in by_id(answer["leaves"])


def test_an_answer_says_where_the_evidence_ends(ask):
    notes = " ".join(ask("--on", "torch==2.99.0")["notes"])
    assert "torch 2.99.0 was never run" in notes
    assert "as no version of torchao is given" in notes
    assert "no range is proven: pytorch/ao#2074" in notes


def test_the_count_says_which_are_no_defects(ask):
    assert "by design or feature requests" in ask("--all")["summary"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--recipe", "fsdp3"], "Did you mean fsdp1 or fsdp2?"),
        (["--recipe", " "], "the recipe is empty"),
        (["--model", "qwenn3"], "Did you mean qwen3"),
        (["--on", "2.7.1"], "is not a version such as torch==2.7.1"),
        (["--on", "torch==new"], "not PEP 440"),
        (["--on", "jax==1"], "no bug depends on 'jax'"),
    ],
)
def test_bad_input_gets_a_sentence(capsys, words, cause):
    assert cli.main(["bugs", *words]) == 2
    assert cause in capsys.readouterr().err


def test_ranges_print_merged():
    pieces = ["torch>=2.6", "torch>=2.4,<2.5", "torch>=2.5,<2.6"]
    assert ranges.merged(pieces) == ["torch>=2.4"]
    assert ranges.merged(pieces[:2]) == ["torch>=2.4,<2.5", "torch>=2.6"]


def test_a_quotation_that_the_terminal_cannot_show_is_escaped():
    done = subprocess.run(
        [sys.executable, "-m", "multirank", "explain", "-"],
        input="KeyError: 'caf\xe9'".encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb"KeyError: 'caf\xe9'" in done.stdout


@pytest.mark.parametrize("words", [["bugs", "--recipe", "ddp", "--on", OLD], ["explain", "-"]])
def test_no_answer_needs_torch(words):
    program = "import sys; sys.modules['torch'] = None; import multirank.__main__"
    log = "RuntimeError: expect_autograd_hooks_ INTERNAL ASSERT FAILED"
    done = subprocess.run(
        [sys.executable, "-c", program, *words], input=log, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "pytorch/pytorch#143580" in done.stdout
