"""An exported test runs under plain torchrun, and gets the verdict of its original."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.grid import cells
from fixtures.plans import optimizers
from multirank import RankError, cli, suite
from multirank.base.failure import Failure
from multirank.export.spelling import Speller
from multirank.results import file

FOUNDING = {
    "torchtune2682": "tp-float8-compile-aot-nosp",
    "ao2586": "ddp-float8-compile-aot",
    "ao2074": "fsdp2-eager-256",
    "ao652": "fsdp2-compile-aot-uneven",
    "pytorch111317": "fsdp1-mixed-compile-dynamo",
}


def with_its_markers(report, case):
    (path,) = (suite.root() / "tests" / "issues").glob(f"test_{report}_*.py")
    (marks,) = (
        parameters.marks
        for name, test in runpy.run_path(str(path)).items()
        if name.startswith("test_")
        for parameters in test.pytestmark[0].args[1]
        if parameters.id == case
    )
    return pytest.param(f"{report} and {case}]", marks=marks, id=report)


def run_exported(test, tmp_path):
    folder, blockers = tmp_path / "for upstream", tmp_path / "blockers"
    assert cli.main(["export", test, "-o", str(folder)]) == 0
    blockers.mkdir()
    for name in ("pytest", "multirank"):
        (blockers / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    words = re.search(r"^ +torchrun (.*)", (folder / "README.md").read_text(), re.MULTILINE)[1]
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *words.split()],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(blockers), "DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("test", [with_its_markers(*pair) for pair in FOUNDING.items()])
def test_a_founding_report_ends_the_same_way(test, tmp_path):
    done = run_exported(test, tmp_path)
    if done.returncode != 0:
        said = re.sub(r"(?m)^\[rank\d+\]: ?", "", done.stderr)
        raise RankError(said, 0, Failure.from_text(said))
    assert "passed" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("test", ["pytorch140898 and not zeroed", "pytorch176076 and apart"])
def test_a_report_that_a_release_may_refuse_ends_as_its_test_does(test, tmp_path):
    results = tmp_path / "results.jsonl"
    options = ["tests/issues", "-k", test, f"--multirank-results={results}"]
    subprocess.run(suite.command(sys.executable, options), check=True)
    (record,) = file.read(results).records.values()
    done = run_exported(test, tmp_path)
    if record.verdict == "known":
        assert record.signature.partition("Mismatch: ")[2][:30] in done.stderr
        assert done.returncode != 0 and "AttributeError" not in done.stderr
    else:
        assert (
            "passed" if record.verdict == "passed" else "cannot run"
        ) in done.stdout + done.stderr


@pytest.mark.slow
def test_every_report_can_be_exported_and_has_all_that_it_imports():
    options = ["-p", "export_check", "-q", "tests/issues"]
    variables = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])}
    done = subprocess.run(
        suite.command(sys.executable, options),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    reports = list((suite.root() / "tests" / "issues").glob("test_*.py"))
    assert f"exported {len(reports)} reports" in done.stdout


@pytest.mark.slow
def test_a_selection_of_several_is_refused_with_the_choices(tmp_path, capsys):
    assert cli.main(["export", "ao652", "-o", str(tmp_path / "out")]) == 2
    assert "this selects 6\n  tests/issues/test_ao652_" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_left_alone(tmp_path, capsys):
    (tmp_path / "repro.py").write_text("mine")
    assert cli.main(["export", "ao652", "-o", str(tmp_path)]) == 2
    assert "is in use" in capsys.readouterr().err


def test_arguments_are_spelt_as_the_test_would_spell_them():
    speller = Speller({"optimizers": optimizers})
    assert speller.spell((1, {"a'": [optimizers.ADAMW]})) == """(1, {"a'": [optimizers.ADAMW]})"""
    assert speller.spell(cells.Cell(("tp",))) == "fixtures.grid.cells.Cell(ids=('tp',))"
    assert speller.imports == {"fixtures.grid.cells"}
    with pytest.raises(ValueError, match="has no name"):
        speller.spell(lambda: None)
