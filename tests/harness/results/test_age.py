"""Each record says when it ran and from which commit, and a page says how old a run is."""

import subprocess

import pytest
from support import record, run_of, saved

from multirank import cli, suite
from multirank.releases import sweep
from multirank.results import file, origin


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *who, "-C", folder, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_record_has_the_commit_of_the_project_whose_test_it_is(project, monkeypatch):
    def only_record():
        project.runpytest_subprocess("--multirank-results=r.jsonl")
        run = file.read(project.path / "r.jsonl")
        (found,) = run.records.values()
        assert found.date >= run.setting.started
        return found.commit, found.commit_date

    test = project.makepyfile("def test_it(): pass")
    assert only_record() == ("", "")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2020-02-03T12:00:00")
    for words in (["init"], ["add", test], ["commit", "-m", "a test"]):
        git(project.path, *words)
    head = git(project.path, "rev-parse", "HEAD")
    assert only_record() == (head, "2020-02-03")
    test.write_text("def test_it(): assert True")
    assert only_record() == (f"{head}+edited", "2020-02-03")


@pytest.mark.parametrize(
    ("stamp", "expected"),
    [("abc 2026-01-02\n", ("abc", "2026-01-02")), ("$Format:%H %cs$", ("", ""))],
)
def test_an_installed_suite_has_its_own_commit(tmp_path, monkeypatch, stamp, expected):
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "-m", "the project around the environment")
    (home := tmp_path / "suite").mkdir()
    (home / "stamp").write_text(stamp)
    monkeypatch.setattr(suite, "root", lambda: home)
    monkeypatch.setattr(origin, "_STAMP", home / "stamp")
    assert origin.commit_of(home) == expected


def of_day(name, day):
    when = f"2026-03-0{day}"
    return record(name, date=f"{when}T10:00:00+00:00", commit=str(day) * 40, commit_date=when)


@pytest.mark.parametrize("suffix", [".md", ".html"])
def test_a_file_that_has_added_up_keeps_each_age_and_the_page_says_it(tmp_path, suffix):
    path, page = tmp_path / "set.jsonl", tmp_path / f"page{suffix}"
    saved(path, run_of(record("from before dates"), of_day("old", 1)))
    sweep.keep(path, run_of(of_day("new", 5), started="2026-03-05T09:00:00+00:00"), lambda _: True)
    assert cli.main(["report", str(path), "-o", str(page)]) == 0
    assert (
        "tests run on 2026-03-01 to 2026-03-05 and unrecorded days, "
        "from 2 commits of 2026-03-01 to 2026-03-05 and unrecorded commits"
    ) in page.read_text()


def test_results_of_other_versions_are_set_aside_and_not_lost(tmp_path):
    path = tmp_path / "set.jsonl"
    saved(path, run_of(record("old")))
    sweep.keep(path, run_of(record("new"), torchao="9", complete=False), lambda _: True)
    assert list(file.read(path).records) == ["new"]
    assert list(file.read(tmp_path / "set.jsonl.previous").records) == ["old"]
