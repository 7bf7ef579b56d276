"""Sweep and bisect, with real uv and environments, on a local index of tiny pretend packages."""

import os
import signal
import subprocess
import sys

import pytest
from packaging.version import Version
from support import eventually, heed_ctrl_c, nightly, record, run_of

from multirank import cli, suite
from multirank.base.errors import BadInput
from multirank.releases import bisection, candidates, environments, evidence, sets, sources, sweep
from multirank.releases.bisection import Behaviour
from multirank.results import file


@pytest.mark.slow
def test_bisect_finds_a_nightly_and_steps_over_builds_that_say_nothing(index, capsys):
    ends = [f"--good={nightly(1)}", f"--bad={nightly(7)}"]
    assert (
        cli.main(["bisect", "test_it.py", "--here", "--package=torchao", "--index", index, *ends])
        == 0
    )
    said = capsys.readouterr().out
    assert f"first bad: torchao {nightly(6)}\n  {nightly(5)} passes\n" in said
    assert f"stepped over {nightly(3)}: would not install" in said
    assert f"stepped over {nightly(4)}: fails with ZeroDivisionError" in said
    assert "github.com/pytorch/ao/commits/main?since=2026-01-05&until=2026-01-06" in said

    ends = [f"--good={nightly(1)}", f"--bad={nightly(5)}"]
    assert (
        cli.main(["bisect", "test_it.py", "--here", "--package=torchao", "--index", index, *ends])
        == 1
    )
    assert "nothing to bisect" in capsys.readouterr().out


@pytest.mark.parametrize("trouble", ["missing", "unreadable"])
def test_an_index_that_does_not_answer_is_not_one_with_no_builds(index, tmp_path, trouble):
    ends = Version(nightly(1)), Version(nightly(7))
    page = tmp_path / "index" / "torchao" / "index.html"
    page.unlink()
    if trouble == "unreadable":
        page.mkdir()
    with pytest.raises(BadInput, match="the package index"):
        candidates.between("torchao", *ends, ["--default-index", index])


def test_a_stored_signature_loses_its_paths_and_keeps_its_cause():
    signature = 'E: from user code: File "/home/a.py", line 1 [...] KeyError: 1'
    compact = sweep._compact(record("t", "known", signature=signature, rerun="pytest"), seed=3)
    assert compact.signature == "E: from user code: [...] KeyError: 1"
    assert compact.rerun == "pytest"


@pytest.mark.parametrize(
    ("builds", "expected"),
    [("ab", (0, 1)), ("aaaab", (3, 4)), ("abbbb", (0, 1)), ("aa??bb", (1, 4)), ("a?ab?b", (2, 3))],
)
def test_the_search_never_takes_an_unusable_build_for_either_end(builds, expected):
    outcomes = {"a": Behaviour("E"), "b": Behaviour(), "?": Behaviour(unusable="no")}
    span = bisection.search(
        len(builds), outcomes["a"], outcomes["b"], lambda n: outcomes[builds[n]]
    )
    assert (span[0], span[-1]) == expected


def test_releases_are_linked_by_commit_or_tag():
    ends = [(Version("2.7.1"), "abc"), (Version("2.8.0"), None)]
    assert candidates.commits_link("torch", ends).endswith("pytorch/pytorch/compare/abc...v2.8.0")


def test_sweep_keeps_results_proposes_a_range_and_resumes(index, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_INDEX", index)
    text = "".join(f"[n{day}]\ninstall = torchao == {nightly(day)}\n" for day in (3, 5, 6))
    (tmp_path / "sets.ini").write_text(text)
    command = ["sweep", "--here", f"--sets={tmp_path / 'sets.ini'}"]
    assert cli.main([*command, "--set=n5"]) == 0
    assert cli.main(command) == 1
    said = capsys.readouterr().out
    assert "n3: would not install" in said
    assert "n5: 1 passed (from before)\nn6: 1 regressed\n" in said
    assert f"is regressed on n6\n  a range that agrees: when='torchao>={nightly(6)}'" in said
    assert file.read(tmp_path / "project/sweep/n6.jsonl").setting.versions["torchao"] == nightly(6)


HALTING = """
import os, pathlib, time, pytest

@pytest.mark.parametrize("name", "abc")
def test_it(name):
    with open("ran", "a") as ran:
        ran.write(name)
    while name == "b" and not os.path.exists("go on"):
        time.sleep(0.05)
"""


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_an_interrupted_sweep_keeps_what_it_finished_and_the_next_says_that_it_waits(
    index, tmp_path, monkeypatch, number
):
    def start():
        command = [sys.executable, "-m", "multirank", "sweep", "--here", "--sets=sets.ini"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c)

    monkeypatch.setenv("UV_INDEX", index)
    here = tmp_path / "project"
    (here / "test_it.py").write_text(HALTING)
    (here / "sets.ini").write_text(f"[n]\ninstall = torchao=={nightly(5)}\n")
    with start() as first:
        try:
            assert eventually(
                lambda: (here / "ran").exists() and "b" in (here / "ran").read_text(), 120
            )
            second = start()
            assert any("waiting for another multirank" in line for line in second.stderr)
            first.send_signal(number)
            assert first.wait(30) == 130
            kept = file.read(here / "sweep" / "n.jsonl")
        finally:
            (here / "go on").touch()
    with second:
        assert second.wait(60) == 0
    assert (list(kept.records), kept.complete) == (["test_it.py::test_it[a]"], False)
    whole = file.read(here / "sweep" / "n.jsonl")
    assert (len(whole.records), whole.complete, (here / "ran").read_text()) == (3, True, "abbc")


def test_a_thin_sweep_runs_what_differs_around_a_set(index, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_INDEX", index)
    (tmp_path / "project" / "test_it.py").write_text(
        "import pytest, torchao\n"
        "@pytest.mark.parametrize('calls', [0, 1])\n"
        "def test_it(calls): [torchao.work() for _ in range(calls)]\n"
    )
    (tmp_path / "sets.ini").write_text(
        f"[n5]\ninstall = torchao=={nightly(5)}\nbetween = n2 n6\n"
        + "".join(f"[n{day}]\ninstall = torchao=={nightly(day)}\n" for day in (2, 6))
    )
    command = ["sweep", "--here", "--thin", f"--sets={tmp_path / 'sets.ini'}"]
    assert cli.main([*command, "--set=n5"]) == 2
    assert "add --set n2" in capsys.readouterr().err
    assert cli.main(command) == 1
    ran = {day: list(file.read(tmp_path / f"project/sweep/n{day}.jsonl").records) for day in (2, 5)}
    assert ran[5] == ["test_it.py::test_it[1]"]
    assert len(ran[2]) == 2


def test_the_environment_used_longest_ago_makes_room(tmp_path, monkeypatch):
    def install(store, path, python, arguments):
        path.mkdir()
        (path / "torch").write_bytes(bytes(1000))

    monkeypatch.setenv("MULTIRANK_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "theirs"))
    monkeypatch.setattr(environments.Store, "_install", install)
    monkeypatch.setattr(environments, "LARGEST", 1100)
    store, paths = environments.Store(2500 / environments.GB), {}
    for age, name in enumerate("abac"):
        with store.environment([name]) as environment:
            paths[name] = environment.path
        os.utime(paths[name] / "multirank-finished", (age, age))
    assert [name for name, path in paths.items() if path.exists()] == ["a", "c"]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ("2.4/0.4:passed 2.5/0.7:known 2.6/0.9:known 2.8/0.9:passed", ["torch>=2.5,<2.8"]),
        ("2.9/0.16:passed 2.9/0.17:known", ["torchao>=0.17"]),
        ("2.6/0.9:passed 2.7/0.9:known 2.7/0.16:passed", ["torch>=2.7", "torchao>=0.9,<0.16"]),
        ("2.5/0.7:known 2.6/0.7:passed 2.7/0.7:known", None),
    ],
)
def test_the_range_that_agrees(seen, expected):
    runs = {}
    for word in seen.split():
        torch, torchao, verdict = word.replace(":", "/").split("/")
        runs[word] = run_of(record("t", verdict, "a/b#1"), torch=torch, torchao=torchao)
    (found,) = evidence.gather(runs).values()
    assert evidence.propose(found) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no release set"),
        ("install = torch", "not a file of release sets"),
        ("[a]\ninstal = torch", "'instal' is not one of"),
        ("[a]\ninstall = torch --index-url x", "'--index-url' is not a requirement"),
        ("[a]\ninstall = torch\nbetween = a b", "two or more other sets"),
        ("[../a]\ninstall = torch", "becomes a file's"),
    ],
)
def test_a_bad_file_of_sets_is_refused(tmp_path, text, cause):
    (tmp_path / "sets.ini").write_text(text)
    with pytest.raises(BadInput, match=cause):
        sets.read(tmp_path / "sets.ini")


def test_the_results_in_the_repository_are_of_their_sets_and_show_no_failure():
    releases = {release.name: release for release in sets.read(sets.default_file())}
    paths = list((suite.root() / "releases").glob("*.jsonl"))
    assert paths
    for path in paths:
        release, run = releases[path.stem], file.read(path)
        assert run.complete
        assert f"torch=={run.setting.versions['torch']}" in release.install
        assert [r.id for r in run.records.values() if r.has_failed] == []


def test_only_an_edit_that_can_change_a_verdict_restarts_a_sweep(tmp_path, monkeypatch):
    def digest_with(name, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
        return sources.digest(["tests/test_a.py", "-k", "longer than a file name " * 20], False)

    monkeypatch.setattr(suite, "root", lambda: tmp_path)
    monkeypatch.setattr(suite, "PACKAGE", tmp_path / "multirank")
    (tmp_path / "multirank").mkdir()
    first = digest_with("tests/test_a.py", "bug(when='torch>=2')")
    assert first == digest_with("tests/test_a.py", "'Prose.'\nbug(when='torch>=2', about='x') # y")
    assert first == digest_with("tests/test_b.py", "not_selected()")
    assert first == digest_with("multirank/cli/report.py", "reads_results()")
    second = digest_with("tests/test_a.py", "bug(when='torch>=3')")
    assert len({first, second, digest_with("fixtures/models.py", "trains()")}) == 3
