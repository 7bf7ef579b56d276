"""The plugin as someone else's project meets it. These runs start no rank, unless they say so."""

import re
import shlex
import sys
from xml.etree import ElementTree

import pytest
from support import COLD

from multirank import suite
from multirank.results import file

EVERY_VERDICT = """
import pytest

def bug(number, when, **more):
    return pytest.mark.known_bug(f"a/b#{number}", when=when, match="boom", **more)

@pytest.fixture
def broken(): raise RuntimeError("boom")

@bug(1, "lib>=2")
def test_known(): raise RuntimeError("boom")
@bug(2, "lib>=2")
def test_fixed(): pass
@bug(3, "lib>=2")
def test_changed(): raise RuntimeError("bang")
@bug(4, "lib<2")
def test_regressed(): raise RuntimeError("boom")
@bug(5, "lib<2")
def test_new(): raise RuntimeError("bang")
@bug(6, "lib<2")
def test_passed(): pass
@bug(7, "lib>=2", seen_on="cuda")
def test_unconfirmed(): pass
@bug(8, "lib>=2")
def test_error(broken): pass
@bug(9, "lib>=2")
def test_skipped(): pytest.skip("no such thing here")
"""
ORDER = [
    "known",
    "fixed",
    "changed",
    "regressed",
    "new",
    "passed",
    "unconfirmed",
    "error",
    "skipped",
]


@pytest.mark.parametrize("workers", [[], ["-n2"]], ids=["alone", "xdist"])
def test_every_verdict_reaches_the_terminal_junit_and_the_results_file(
    project, installed_versions, workers
):
    installed_versions(lib="2.1")
    project.makepyfile(test_it=EVERY_VERDICT)
    options = ("-rx", "--junitxml=junit.xml", "--multirank-results=out.jsonl", *COLD)
    result = project.runpytest_subprocess(*options, *workers)

    result.assert_outcomes(xfailed=1, failed=4, passed=2, errors=1, skipped=1)
    text = result.stdout.str()
    assert re.search(r"XFAIL .*test_known - known: a/b#1", text)
    assert "1 skipped: no such thing here" in text
    assert re.search(r"multirank: torch \S+, torchao .*\nmultirank: cpu with gloo", text)
    run = file.read(project.path / "out.jsonl")
    assert run.complete
    for number, verdict in enumerate(ORDER, start=1):
        line = rf"^{verdict} +a/b#{number} +https://github.com/a/b/issues/{number} "
        assert re.search(line, text, re.MULTILINE)
        assert run.records[f"test_it.py::test_{verdict}"].verdict == verdict
    cases = {
        c.get("name"): c for c in ElementTree.parse(project.path / "junit.xml").iter("testcase")
    }
    for number, verdict in enumerate(ORDER, start=1):
        case = cases[f"test_{verdict}"]
        assert case.find(".//property[@name='multirank_verdict']").get("value") == verdict
        if (failure := case.find("failure")) is not None:
            assert re.search(rf"{verdict}: .*a/b#{number}", failure.text)


def test_the_summary_counts_a_test_once_however_many_forms_its_bug_has(project):
    project.makepyfile(
        test_it="""
        import pytest
        @pytest.mark.known_bug("a/b#1", when="pytest<3", match="bang")
        @pytest.mark.known_bug("a/b#1", when="pytest>=3", match="boom")
        def test_two_forms(): raise RuntimeError("boom")
        """
    )
    project.runpytest_subprocess().stdout.fnmatch_lines(["known  a/b#1  *  (1 known)"])


@pytest.mark.parametrize("workers", [[], ["-n2"]], ids=["alone", "xdist"])
def test_a_malformed_marker_is_a_collection_error_that_names_the_test(project, workers):
    project.makepyfile(
        test_it="""
        import pytest
        @pytest.mark.known_bug("a/b#1", when="torch>=2", match=".*")
        def test_sloppy(): pass
        """
    )
    result = project.runpytest_subprocess(*workers)
    assert result.ret != 0
    result.stdout.fnmatch_lines(["*test_it.py::test_sloppy: known_bug: *matches anything*"])


def test_a_package_that_is_not_installed_gets_a_warning(project):
    project.makepyfile(
        """
        import pytest
        @pytest.mark.known_bug("a/b#1", when="trorch>=2", match="boom")
        def test_it(): pass
        """
    )
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*'trorch', which is not installed*"])


def test_a_project_that_does_not_use_it_sees_no_change(project):
    project.makepyfile(
        """
        import sys, psutil, pytest
        def test_clean():
            assert "torch" not in sys.modules and not psutil.Process().children()
        def test_fails(): assert 1 == 2
        def test_skips(): pytest.skip("why")
        """
    )

    def output(*options):
        lines = project.runpytest_subprocess("-rA", *options).outlines[:-1]
        return [line for line in lines if not line.startswith("plugins:")]

    assert output() == output("-p", "no:multirank")
    assert project.runpytest_subprocess("-k", "skips").ret == 0


@pytest.mark.parametrize("entry_point", [True, False])
def test_the_root_conftest_loads_it_with_or_without_the_entry_point(
    project, monkeypatch, entry_point
):
    if not entry_point:
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.makeconftest((suite.root() / "conftest.py").read_text())
    project.makepyfile("def test_it(torchrun): assert torchrun.nproc == 4")
    project.runpytest_subprocess("--multirank-nproc=4").assert_outcomes(passed=1)


def test_a_suite_that_skipped_everything_fails(project):
    project.makeini("[pytest]\nmultirank_suite = true")
    project.makepyfile("import pytest\ndef test_it(torchrun): pytest.skip('needs 9 GPUs')")
    result = project.runpytest_subprocess()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*every test was skipped*"])


def test_no_skips_fails_a_skip_wherever_it_comes_from(project):
    project.makepyfile(
        test_a="""
        import pytest
        def test_body(torchrun): pytest.skip("in the body")
        @pytest.mark.skip(reason="by a marker")
        def test_marked(): pass
        """,
        test_b="import pytest\npytest.importorskip('no_such_module')",
    )
    result = project.runpytest_subprocess("--multirank-no-skips", "--continue-on-collection-errors")
    result.assert_outcomes(failed=1, errors=2)
    result.stdout.fnmatch_lines(["*--multirank-no-skips: skipped: in the body*"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--multirank-device=cuda", "CUDA_VISIBLE_DEVICES hides every GPU"),
        ("--multirank-nproc=0", "not a positive whole number"),
        ("--multirank-nproc=65", "from 2 to 64"),
        ("--multirank-timeout=nan", "not a positive number of seconds"),
        ("--multirank-nodes=2", "go together"),
        ("--multirank-nodes=2 --multirank-prefix=nosuch --multirank-shared-dir=.", "no command"),
        ("--multirank-results=test_it.py", "will not be overwritten"),
    ],
)
def test_a_bad_option_is_a_usage_error_that_names_the_cause(project, monkeypatch, options, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.makepyfile(test_it="def test_it(): pass")
    result = project.runpytest_subprocess(*options.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert cause in result.stderr.str()


@pytest.mark.slow
def test_a_failure_on_a_real_rank_reads_like_a_local_one_and_can_be_rerun(project):
    project.makepyfile(
        **{
            "odd dir/test_it": """
            import os, sys, pytest

            def body(limit):
                rank = int(os.environ["RANK"])
                print("out of", rank); print("err of", rank, file=sys.stderr)
                import torch.distributed as dist; dist.barrier()
                assert rank + 40 < limit

            @pytest.mark.parametrize("limit", [41], ids=["$(x) 'y'"])
            def test_it(torchrun, limit): torchrun(body, limit)
            """
        }
    )
    result = project.runpytest_subprocess("--import-mode=importlib", "--multirank-logs=logs", *COLD)
    result.stdout.fnmatch_lines(
        [
            "E * multirank.RankError: rank 1 failed: AssertionError: assert (1 + 40) < 41",
            'E * File "*test_it.py", line 7, in body',
            "E * assert rank + 40 < limit",
            "*- Captured stdout of rank 0 call -*",
            "out of 0",
            "*- Captured stderr of rank 1 call -*",
            "*err of 1",
            "1 test ran on cpu with gloo, cold",
        ]
    )
    assert "multirank/launch" not in result.stdout.str()
    (log,) = project.path.glob("logs/*/call1/rank1.stdout")
    assert "out of 1" in log.read_text()
    (rerun,) = (line for line in result.outlines if line.startswith("pytest "))
    again = project.run(sys.executable, "-m", *shlex.split(rerun), "--collect-only", "-q")
    again.stdout.fnmatch_lines(["1 test collected*"])
    assert "--multirank-launch=cold" in rerun
