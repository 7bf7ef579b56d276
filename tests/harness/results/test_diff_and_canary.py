"""Changes that leave a test's verdict as it was, and what `diff` and `canary` say in words."""

import subprocess

import pytest
from support import record, run_of, saved

from multirank import cli
from multirank.bugs import entries
from multirank.results import diff, file
from multirank.results.record import NOT_FINITE


def known(bug="a/b#1", **more):
    return record("t", "known", bug, **{"signature": "Mismatch", **more})


@pytest.fixture(params=["diff", "canary"])
def compare(request, tmp_path, capsys):
    def run(old, new):
        if request.param == "diff":
            words = [saved(tmp_path / "old", old), saved(tmp_path / "new", new)]
        else:
            saved(tmp_path / "kept" / "accepted.jsonl", old)
            words = [saved(tmp_path / "new", new), str(tmp_path / "kept")]
        return cli.main([request.param, *words]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (known(), known("a/b#2"), "a/b#1 -> a/b#2"),
        (known(device="cuda"), known(), "it ran on cuda, and now runs on cpu"),
        (known(mismatch_size=0.06), known(mismatch_size=511), "grew from 0.06 to 511"),
        (known(mismatch_size=0.07), known(mismatch_size=0.7), "grew from 0.07 to 0.7"),
        (known(mismatch_size=0.06), known(mismatch_size=NOT_FINITE), "to NaN or infinity"),
    ],
)
def test_a_known_failure_that_is_no_longer_the_same_is_worse(compare, old, new, words):
    status, said = compare(run_of(old), run_of(new))
    assert status == 1
    assert words in said


@pytest.mark.parametrize(("old", "new"), [(0.06, 0.5), (511, 0.06), (0, 511)])
def test_a_size_that_grew_less_or_was_not_recorded_is_not_worse(compare, old, new):
    assert compare(run_of(known(mismatch_size=old)), run_of(known(mismatch_size=new)))[0] == 0


def test_a_bug_is_told_in_words_or_failing_that_by_its_link(compare):
    _, said = compare(run_of(known("pytorch/ao#652")), run_of(known("their/project#3")))
    assert f"pytorch/ao#652: {entries.load()['pytorch/ao#652'].breaks[:20]}" in said
    assert "their/project#3: https://github.com/their/project/issues/3" in said


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("tests", "tests -k a", ["the selections differ: tests -> tests -k a"]),
        ("", "tests -k a", ["the selections may differ"]),
        ("tests", "tests", []),
    ],
)
def test_missing_tests_come_with_what_was_selected(compare, old, new, words):
    both = run_of(record("a"), record("b"), selection=old)
    status, said = compare(both, run_of(record("a"), selection=new))
    assert status == 1 and "passed -> missing" in said
    assert said.count("the selections") == len(words)
    assert all(text in said for text in words)


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("E: ranks 2", "E: ranks 4 [...] KeyError", True),
        ("E: ranks 2 [...] OSError", "E: ranks 2 [...] KeyError", False),
        ("", "E", False),
    ],
)
def test_signatures_are_compared_as_far_as_both_go(old, new, same):
    assert diff.is_same_failure(old, new) == same


def night(tmp_path, test, *options, **setting):
    tonight = saved(tmp_path / "tonight", run_of(test, **setting))
    return cli.main(["canary", tonight, str(tmp_path / "kept"), *options])


def test_a_mismatch_cannot_creep_up_night_by_night(tmp_path):
    assert [night(tmp_path, known(mismatch_size=size)) for size in (1, 4, 16)] == [0, 0, 1]
    assert night(tmp_path, known(mismatch_size=16), "--accept") == 0
    assert night(tmp_path, known(mismatch_size=16)) == 0


def test_a_lost_baseline_is_said_and_can_stay_red_until_accepted(tmp_path):
    report = tmp_path / "kept" / "report.md"
    assert night(tmp_path, known()) == 0
    assert report.read_text().startswith("**There is no baseline.**")
    assert night(tmp_path, known(), "--require-baseline") == 0
    assert "baseline" not in report.read_text()
    (tmp_path / "kept" / "accepted.jsonl").unlink()
    assert [night(tmp_path, known(), "--require-baseline") for _ in range(2)] == [1, 1]
    assert "the baseline is lost" in report.read_text()
    assert night(tmp_path, known(), "--require-baseline", "--accept") == 0


def test_a_bisection_has_the_seed_and_passes_over_a_version_it_cannot_read(tmp_path, monkeypatch):
    def bisect(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0, "first bad")

    commands = []
    monkeypatch.setattr(subprocess, "run", bisect)
    night(tmp_path, record("t"), started="2025-01-01T00:00:00+00:00")
    assert night(tmp_path, known(), torch="my build", torchao="0.12.0", seed=7) == 1
    assert "'my build', which is not PEP 440" in (tmp_path / "kept" / "report.md").read_text()
    (command,) = commands
    assert {"--package=torchao", "--pytest-arg=--multirank-seed=7"} <= set(command)


def test_a_full_disk_gets_a_sentence_and_leaves_the_baseline(tmp_path, capsys):
    night(tmp_path, known())
    (tmp_path / "kept" / ".accepted.jsonl.draft").symlink_to("/dev/full")
    assert night(tmp_path, record("t")) == 2
    assert "accepted.jsonl could not be written: No space left" in capsys.readouterr().err
    assert file.read(tmp_path / "kept" / "accepted.jsonl").records["t"].verdict == "known"


@pytest.mark.parametrize(("commit", "given"), [("a" * 40, "a" * 40), ("a\nconclusion=x", "")])
def test_the_relay_is_told_the_conclusion_and_that_a_known_bug_is_no_pass(tmp_path, commit, given):
    tests = [record("a"), record("b", "known", "a/b#1"), record("c", "skipped"), record("d", "new")]
    tonight = saved(tmp_path / "tonight", run_of(*tests, torch_commit=commit))
    outputs = tmp_path / "outputs"
    assert cli.main(["canary", tonight, str(tmp_path / "kept"), f"--outputs={outputs}"]) == 1
    assert outputs.read_text().splitlines() == [
        "conclusion=failure",
        f"torch-commit={given}",
        *("passed=1", "failed=1", "skipped=2"),
        'test-results={"passed": 1, "failed": 1, "skipped": 2}',
    ]


def drawn(name, verdict="passed", **more):
    return record(
        f"tests/combinations/test_grid.py::test_cell[{name}]", verdict, drawn=True, **more
    )


@pytest.fixture
def reductions(monkeypatch):
    asked = []

    def run(command, **_):
        asked.append(command[command.index("multirank") + 1 :])
        return subprocess.CompletedProcess(command, 0, "a: fails\n\nsmallest: b\nneeds: tp, sr\n")

    monkeypatch.setattr(subprocess, "run", run)
    return asked


def test_drawn_cells_that_come_and_go_are_not_worse(compare, reductions):
    old = run_of(record("t"), drawn("a"), drawn("b", "new", signature="KeyError"))
    new = run_of(record("t"), drawn("c"), drawn("d", "new", signature="IndexError: far"))
    status, said = compare(old, new)
    assert status == 0
    assert "found" in said.lower() and "IndexError: far" in said and "test_cell[d]" in said
    assert not any(f"test_cell[{name}]" in said for name in "abc")


def test_a_drawn_cell_that_passed_before_can_regress(compare, reductions):
    assert compare(run_of(drawn("a")), run_of(drawn("a", "new", signature="KeyError")))[0] == 1


def test_the_canary_reduces_the_quickest_cell_of_each_new_failure(tmp_path, reductions):
    saved(tmp_path / "kept" / "accepted.jsonl", run_of(record("t")))
    slow, quick, other = (
        drawn(name, "new", signature=signature, duration=seconds)
        for name, signature, seconds in [
            ("a", "KeyError: 1", 9),
            ("b", "KeyError: 2", 1),
            ("c", "No", 5),
        ]
    )
    tonight = saved(tmp_path / "new", run_of(record("t"), slow, quick, other, seed=3))
    assert cli.main(["canary", tonight, str(tmp_path / "kept")]) == 0
    assert [(words[0], words[-1]) for words in reductions] == [
        ("reduce", quick.id),
        ("reduce", other.id),
    ]
    assert "--seed=3" in reductions[0]
    assert "needs: tp, sr" in (tmp_path / "kept" / "report.md").read_text()
