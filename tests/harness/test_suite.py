"""The suite as a whole: its names, and the cells that the grid chooses."""

import json
import re
import subprocess
import sys

import pytest

from fixtures import bugs
from fixtures.grid import cells, covering, exploring, reducing, selecting
from multirank import cli, recipe, suite
from multirank.base.failure import Failure
from multirank.bugs import ranges
from multirank.results import file

GRID = suite.root() / "tests" / "combinations"
DESK = cells.read(GRID / "default.txt")
FEATURES = ("fsdp1", "fsdp2", "hsdp", "ddp", "tp", "float8", "eager", "compile")
FEATURES += ("pipeline", "moe", "lora", "muon", "trainer")
REPORTS = ("torchtune2682", "ao2586", "ao2074", "ao652", "pytorch111317")

# One collection serves every word: it asks pytest's own -k and -m what each would select.
COLLECT = """
import json, sys, psutil, pytest
from _pytest.mark import deselect_by_keyword, deselect_by_mark

class Ask:
    def pytest_collection_finish(self, session):
        found, config = {"all": [item.nodeid for item in session.items]}, session.config
        for option, deselect in (("keyword", deselect_by_keyword), ("markexpr", deselect_by_mark)):
            for word in sys.argv[2:]:
                if option == "markexpr" and word[-3:].isdigit():
                    continue  # a report is no marker
                setattr(config.option, option, word)
                deselect(items := list(session.items), config)
                found[f"{option} {word}"] = [item.nodeid for item in items]
            setattr(config.option, option, "")
        found["children"] = len(psutil.Process().children())
        json.dump(found, open(sys.argv[1], "w"))

outside = "test_grid.py::test_cell[tp-mixed-adamw4bit-eager-tied-onerow-real-clip]"
paths = [f"tests/{to}" for to in ("issues", "architectures", "combinations")]
paths += [f"tests/combinations/{outside}"]
sys.exit(pytest.main(["--collect-only", "-q", *paths], [Ask()]))
"""


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    path = tmp_path_factory.mktemp("collected") / "found.json"
    command = [sys.executable, "-c", COLLECT, str(path), *FEATURES, *REPORTS, "founding"]
    subprocess.run(command, cwd=suite.root(), check=True)
    return json.loads(path.read_text())


def test_each_word_selects_just_what_it_says(collected):
    def words(test):
        return re.split(r"[\[\]-]", test.partition("[")[2])

    for word in FEATURES:
        expected = [test for test in collected["all"] if word in words(test)]
        assert collected[f"keyword {word}"] == collected[f"markexpr {word}"] == expected != []
    for word in REPORTS:
        expected = [test for test in collected["all"] if f"/test_{word}_" in test]
        assert collected[f"keyword {word}"] == expected != []
        assert len(set(expected) & set(collected["markexpr founding"])) == 2
    assert set(collected["keyword hsdp"]) < set(collected["keyword fsdp2"])
    assert sorted(collected["keyword eager"] + collected["keyword compile"]) == sorted(
        collected["all"]
    )
    assert collected["children"] == 0
    assert any(
        "tp-mixed-adamw4bit-eager-tied-onerow-real-clip" in test for test in collected["all"]
    )


def test_pairs_covers_what_it_must():
    chosen = cells.read(GRID / "pairs.txt")
    assert covering.extend(chosen) == chosen, "run scripts/cover"


def bugs_met(cell, versions):
    found = bugs.of_recipe(cell.recipe)
    return {bug.id for bug in found if ranges.locate(bug.requirements, versions.get).inside}


def test_the_desk_grid_uses_every_value_but_the_threads():
    def values(chosen):
        return {value for cell in chosen for value in cell.ids}

    assert set(cells.VALUES) - values(DESK) == {"threads64"}
    with_fsdp2 = [cell for cell in DESK if cell.has("fsdp2")]
    possible = [cell for cell in cells.read(GRID / "pairs.txt") if cell.has("fsdp2")]
    assert values(possible) - values(with_fsdp2) == {"threads64"}
    assert any(cell.has("inductor model real") for cell in with_fsdp2)


@pytest.mark.parametrize("word", ["fsdp2", ""])
def test_the_desk_shows_each_bug_that_a_stored_run_has_shown(word):
    """A cell that has not run on a release counts there only if no other bug could come first."""
    missing = set()
    for path in (suite.root() / "releases").glob("*.jsonl"):
        run = file.read(path)
        shown = {
            test: {bug.id for bug in record.bugs if bug.verdict == "known"}
            for test, record in run.records.items()
            if word in test and not test.startswith("tests/architectures")
        }
        at_the_desk = [ids for test, ids in shown.items() if test.startswith("tests/issues")]
        for cell in (cell for cell in DESK if word in cell.name):
            met = bugs_met(cell, run.setting.versions)
            test = f"tests/combinations/test_grid.py::test_cell[{cell.name}]"
            at_the_desk.append(shown.get(test, met if len(met) == 1 else set()))
        missing |= {
            (path.stem, b) for b in set().union(*shown.values()) - set().union(*at_the_desk)
        }
    assert missing == set()


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_the_summary_counts_the_selected_cells_that_were_left_out(workers):
    plain = cells.PLAIN.name
    others = [c for c in cells.read(GRID / "pairs.txt") if c.has("muon") and c not in DESK]
    selection = f"({plain}) or (muon and not {' and not '.join(c.name for c in DESK)})"
    command = [sys.executable, "-m", "pytest", "-q", "-n", workers, "-k", selection, GRID]
    done = subprocess.run(command, cwd=suite.root(), capture_output=True, text=True)
    assert f"left out {len(others)} of this selection's cells" in done.stdout
    assert "\n1 passed" in done.stdout


def test_the_smoke_grid_has_every_value_that_is_quick():
    values = {value for cell in cells.read(GRID / "smoke.txt") for value in cell.ids}
    assert set(cells.VALUES) - values <= {"inductor", "threads64"}


def test_a_selection_from_the_full_grid_has_just_what_it_names():
    def selected(keyword):
        return list(selecting.combinations(keyword, lambda word: False))

    found = selected("fsdp2-hsdp and muon and (moe or llama) and eager and real-plain and bf16")
    assert len(found) == 2 * 3 * 2  # models, core shapes, offloading or not
    assert all(cell.has("hsdp muon moe|llama plain bf16") for cell in found)
    with pytest.raises(ValueError, match="narrow it"):
        selected("pipeline or muon or moe or lora or mxfp8 or meta or ragged or threads64")


def test_a_name_gives_back_its_cell():
    for cell in (*cells.read(GRID / "pairs.txt"), *exploring.draw(30, seed=0)):
        assert cells.parse(cell.name) == cell


def test_stored_cells_keep_their_names():
    tests = {test for path in suite.stored_runs() for test in file.read(path).records}
    names = {test.rpartition("[")[2][:-1] for test in tests if test.startswith(suite.GRID)}
    assert any("-offload-" in name for name in names)
    assert {cells.parse(name).name for name in names} == names


def test_the_explorer_draws_new_cells_by_its_seed():
    first = exploring.draw(20, seed=1)
    assert len(set(first)) == 20
    assert exploring.draw(10, seed=1) == first[:10]
    assert set(exploring.draw(20, seed=2)).isdisjoint(first)
    assert exploring.draw(10, seed=1, known=first[:10]) == first[10:]


def test_a_cell_in_no_list_meets_a_bug_by_its_needs_and_its_signature():
    def found(name, message):
        met = bugs.unforeseen(cells.parse(name).recipe, Failure([message]))
        return {bug.id for bug in met}

    message = "max(): Expected reduction dim to be specified for input.numel() == 0"
    gathered = "fsdp2-float8-gather-adamw-eager-own-uneven-real-plain"
    padding = "setStorage: sizes [2] are out of bounds"
    assert found(gathered, padding) == {"pytorch/ao#3982"}
    assert found(gathered, message) == set(), "it was not raised in float8's code"
    assert found(gathered.replace("-gather", ""), padding) == set()


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--multirank-seed", "--multirank-explore-seed"])
def test_drawn_cells_are_added_and_marked(option):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "drawn", GRID]
    command += ["--multirank-explore=3", f"{option}=7"]
    done = subprocess.run(command, cwd=suite.root(), capture_output=True, text=True)
    found = set(re.findall(r"test_cell\[(.*)\]", done.stdout))
    assert found == {cell.name for cell in exploring.draw(3, seed=7)}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("fsdp3", "is not a cell's name, such as ddp-fp32-adamw-eager-own-even-real-plain"),
        ("ddp-fp32-sr-eager-own-even-real-plain", "only where parameters are bf16"),
        ("ddp-alltoall-fp32-adamw-eager-own-even-real-plain", "a layout of tensor parallelism"),
        ("ddp-fp32-adamw-compile-whole-own-even-real-plain", "needs a backend"),
    ],
)
def test_a_bad_name_is_refused_with_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        cells.parse(name)


def test_reduction_keeps_just_what_is_needed_for_the_same_failure():
    def attempt(cell):
        if cell.has(f"fsdp2 bf16 {recipe.LOW_BIT}"):
            return "the bug"
        return "another bug" if cell.has("llama") else None

    name = "fsdp2-hsdp-float8-gather-adamw4bit-compile-break-inductor-llama-uneven-real-clip"
    smallest = reducing.reduce(cells.parse(name), "the bug", attempt)
    assert reducing.ingredients(smallest) == ["fsdp2", "bf16", "adamw8bit"]


@pytest.mark.slow
def test_reduce_says_when_a_cell_does_not_fail_or_does_not_exist(capsys):
    assert cli.main(["reduce", cells.PLAIN.name, "--", "--multirank-seed=3"]) == 1
    assert f"{cells.PLAIN.name}: passes" in capsys.readouterr().out
    assert cli.main(["reduce", "fsdp3"]) == 2
    assert "is not a cell's name" in capsys.readouterr().err
