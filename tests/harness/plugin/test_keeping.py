"""What a run keeps: earlier results, the cause of a failure, and what it takes to repeat one."""

import ast
import dataclasses
import json

import msgspec
import pytest

from multirank import suite
from multirank.base.failure import Failure
from multirank.results import file
from multirank.results.record import NOT_FINITE

RESULTS = "--multirank-results=out.jsonl"


def test_a_mistyped_path_keeps_the_last_results_apart_from_tonights(project):
    project.makepyfile(test_it="def test_it(): pass")
    project.runpytest(RESULTS)
    good = (project.path / "out.jsonl").read_text()
    for _ in range(2):
        result = project.runpytest(RESULTS, "test_ti.py")
        assert (project.path / "out.jsonl.previous").read_text() == good
        tonight = file.read(project.path / "out.jsonl")
        assert (tonight.records, tonight.complete) == ({}, False)
        assert "kept in" in result.stdout.str() + result.stderr.str()


def test_someone_elses_file_is_not_taken_for_an_earlier_run(project):
    project.makepyfile(test_it="def test_it(): pass")
    project.runpytest(RESULTS)
    (project.path / "out.jsonl.previous").write_text("mine")
    assert "out.jsonl.previous is not a results file" in project.runpytest(RESULTS).stderr.str()
    assert (project.path / "out.jsonl.previous").read_text() == "mine"


def test_a_disk_that_fills_fails_the_run_and_leaves_a_file_that_opens(project):
    project.makepyfile(
        """
        import os, resource
        def test_first(): pass
        def test_fills_it():
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("out.jsonl") + 9, -1))
        def test_frees_it(): resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        """
    )
    # The limit holds for every file, so that output is neither captured nor shown meanwhile.
    result = project.runpytest_subprocess(
        RESULTS, "-s", "-o", "console_output_style=classic", "-qq"
    )
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["FAILED: *out.jsonl is incomplete: File too large"])
    run = file.read(project.path / "out.jsonl")
    assert (len(run.records), run.complete) == (1, False)


def test_a_step_summary_that_cannot_be_written_gets_a_sentence(project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path))
    project.makepyfile("def test_it(torchrun): pass")
    result = project.runpytest()
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["GITHUB_STEP_SUMMARY: * could not be written: Is a directory"])


def test_the_results_have_the_seed_the_selection_and_a_mismatchs_size(project, monkeypatch):
    project.makeconftest((suite.root() / "conftest.py").read_text())
    project.makeini("[pytest]")
    project.makepyfile(
        **{
            "deep/test_it": """
            import pytest
            from multirank.oracle.mismatch import Finding, Mismatch

            @pytest.mark.parametrize("size", [511, float("nan")])
            def test_it(torchrun, size):
                found = [("loss", 0.06), ("loss", size), ("update", 9999)]
                raise Mismatch("off", [Finding(1, k, "w", 0, s, 1e-5) for k, s in found], 2)
            """
        }
    )
    monkeypatch.chdir(project.path / "deep")
    project.runpytest_subprocess(RESULTS, "--multirank-seed=7", "test_it.py", "-k", "not this")
    run = file.read(project.path / "deep" / "out.jsonl")
    assert run.setting.seed == 7
    assert run.setting.selection == "deep/test_it.py -k 'not this' --multirank-grid default"
    assert [record.mismatch_size for record in run.records.values()] == [511, NOT_FINITE]
    assert all("--multirank-seed=7" in record.rerun for record in run.records.values())


def test_a_cut_is_marked_and_keeps_the_cause(project):
    project.makepyfile(
        """
        FRAMES = '  File "a.py", line 1, in load\\n    read()\\n' * 200
        def test_pasted(torchrun):
            said = f"Traceback (most recent call last): (RANK 0)\\n{FRAMES}"
            raise OSError(f"ranks: 0, 1\\n{said}UnpicklingError: the cause\\nadvice\\n{FRAMES}")
        def test_long(torchrun): raise OSError(f"lerp({'tensor, ' * 2000}): got the cause")
        def test_wrapped(torchrun): raise OSError("x\\n" * 9000) from KeyError("the cause")
        def test_short(torchrun): raise OSError("whole")
        """
    )
    project.runpytest(RESULTS)
    *cut, whole = file.read(project.path / "out.jsonl").records.values()
    assert len(cut) == 3
    for record in cut:
        assert "the cause" in record.signature.partition(" [...] ")[2]
        assert "characters left out" in record.failure
        assert "the cause" in record.failure.rpartition("\n")[2]
    assert whole.signature == "OSError: whole"


def test_what_signatures_are_tried_on_survives_the_way_from_a_rank():
    try:
        try:
            raise KeyError("handled")
        except KeyError:
            raise OSError("later")  # noqa: B904
    except OSError as error:
        sent = json.dumps(dataclasses.asdict(Failure.from_exception(error)))
    failure = msgspec.json.decode(sent, type=Failure)
    assert failure.errors == ["OSError: later", "KeyError: 'handled'"]
    assert [part.errors for part in failure.to_explain] == [["OSError: later"]]


def test_the_suite_has_no_check_that_pythonoptimize_removes():
    root = suite.root()
    paths = [*root.glob("fixtures/**/*.py"), *root.glob("tests/combinations/*.py")]
    asserts = [
        f"{path}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Assert)
    ]
    assert paths and asserts == [], "use fixtures.gaps.require"
