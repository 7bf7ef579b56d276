"""The catalogue, the skeleton of a new report, and its proof."""

import subprocess
import sys

import pytest
from support import nightly, record, run_of

from multirank import cli, suite
from multirank.base import installed
from multirank.bugs import entries, marker
from multirank.catalogue import skeleton, updating
from multirank.releases import proof, rewriting
from multirank.results import file

ROOT = suite.root()


@pytest.fixture(scope="module")
def catalogue():
    return updating.collect()


def test_the_stored_catalogue_is_current_and_says_enough_of_each_bug(catalogue):
    for path, text in updating.files(catalogue).items():
        assert path.read_text() == text, "run multirank bugs --update"
    assert [entry.id for entry in catalogue if not entry.breaks] == []
    assert [entry.id for entry in catalogue if not entry.upstream.read] == []
    assert [entry.id for entry in catalogue if not all(way.needs for way in entry.ways)] == []


def test_every_page_of_an_unreported_bug_has_its_entry(catalogue):
    pages = {f"unreported/{page.stem}" for page in ROOT.glob("docs/unreported/*.md")}
    assert pages == {entry.id for entry in catalogue if entry.id.startswith("unreported/")}


def test_the_stored_runs_prove_every_report_as_its_markers_stand(catalogue):
    runs = {path.stem: file.read(path) for path in (ROOT / "releases").glob("*.jsonl")}
    ranges, shown = {entry.id: entry.marked for entry in catalogue}, set()
    for path in (ROOT / "tests" / "issues").glob("test_*.py"):
        found = proof.weigh(proof.of_file(runs, f"tests/issues/{path.name}"))
        assert (found.refusals, found.corrections) == ([], {}), f"run multirank prove {path}"
        assert all(when in ranges[bug] for bug, when in found.shown_on), f"prove {path} again"
        shown |= {bug for bug, _ in found.shown_on}
    assert len(shown) >= 90


@pytest.mark.slow
def test_bugs_lists_those_of_the_installed_versions_that_the_words_select(catalogue, capsys):
    assert cli.main(["bugs", "-k", "ddp and not float8"]) == 0
    *listed, total = capsys.readouterr().out.split("\n\n")
    names = {text.split()[0] for text in listed}
    assert names <= {entry.id for entry in catalogue if entry.triggers_on(installed.version)}
    assert "meta-pytorch/torchtune#2682" not in names
    assert "issues/143580\n  DDP with `static_graph` fails" in "".join(listed)
    assert all("\n  workaround: " in text and "\n  first fixed: " in text for text in listed)
    assert f"bugs are known on torch {installed.version('torch')}" in total


@pytest.mark.slow
def test_k_points_to_recipe_when_no_test_has_all_its_words(capsys):
    assert cli.main(["bugs", "-k", "fsdp1 and fsdp2"]) == 0
    assert "multirank bugs --recipe 'fsdp1 fsdp2'" in capsys.readouterr().out


@pytest.mark.slow
def test_bugs_refuses_words_that_pytest_cannot_read(capsys):
    assert cli.main(["bugs", "-k", "ddp and"]) == 2
    assert "Wrong expression passed to '-k'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("whens", "expected"),
    [
        (["torch>=2.5,<2.6", "torch>=2.5,<2.10"], ["torch 2.10"]),
        (["torch>=2.4,<2.6", "torch>=2.6"], []),
        ([["torch>=2.5,<2.7", "torchao<0.16"]], ["torch 2.7", "torchao 0.16"]),
    ],
)
def test_a_bug_is_fixed_where_its_last_range_ends(whens, expected):
    bugs = [marker.parse(["a/b#1"], {"when": when, "match": "it"}) for when in whens]
    assert entries.fixed_in(bugs) == expected


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "tests" / "issues").mkdir(parents=True)
    monkeypatch.setattr(suite, "clone", lambda: tmp_path)
    return tmp_path / "tests" / "issues"


@pytest.mark.slow
def test_a_skeleton_fails_until_it_is_filled_in_and_is_never_overwritten(clone, capsys):
    assert cli.main(["new", "https://github.com/some/Re-po/issues/7#issuecomment-1", "lost_x"]) == 0
    path = clone / "test_repo7_lost_x.py"
    assert marker.link("some/Re-po#7") in path.read_text()
    command = suite.command(sys.executable, ["-k", "repo7", str(path)])
    done = subprocess.run(command, capture_output=True, text=True)
    assert " 2 failed" in done.stdout, done.stdout
    path.write_text("my work")
    assert cli.main(["new", "some/Re-po#7"]) == 2
    assert "has a test already" in capsys.readouterr().err
    assert path.read_text() == "my work"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["7"], "neither 'owner/repo#N' nor"),
        (['a/b#7"; import os'], "neither 'owner/repo#N' nor"),
        (["a/b#7", "../x"], "part of a file's name"),
        (["a/b#7", "unused_output"], "-k tp would select"),
    ],
)
def test_new_refuses_a_bad_name(clone, capsys, words, cause):
    assert cli.main(["new", *words]) == 2
    assert cause in capsys.readouterr().err
    assert skeleton.files_of("a/b#7", clone) == []


DRAFT = """import pytest, torchao
BUG = pytest.mark.known_bug("a/b#1", when="torchao>=0", match="{match}")  # é
@pytest.mark.parametrize("works", [pytest.param(True, marks=BUG){control}])
def test_it(works): works and torchao.work()
"""


def test_prove_writes_the_range_and_refuses_what_proves_nothing(
    index, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("UV_INDEX", index)
    project, sets = tmp_path / "project", tmp_path / "sets.ini"
    sets.write_text("".join(f"[n{day}]\ninstall = torchao=={nightly(day)}\n" for day in (5, 6)))
    drafts = {
        "test_good.py": DRAFT.format(match="the bug", control=", False"),
        "test_alone.py": DRAFT.format(match="the bug", control=""),
        "test_other.py": DRAFT.format(match="another bug", control=", False"),
    }
    for name, text in drafts.items():
        (project / name).write_text(text)
    assert cli.main(["prove", "--here", f"--sets={sets}", *drafts]) == 1
    said = capsys.readouterr().out
    assert f"proven: test_good.py\n  a/b#1 (torchao>={nightly(6)}) showed on n6\n" in said
    assert "a/b#1 has no control that passes" in said.partition("refused: test_alone.py")[2]
    assert "never failed with its signature" in said.partition("refused: test_other.py")[2]
    drafts["test_good.py"] = drafts["test_good.py"].replace(">=0", f">={nightly(6)}")
    assert {name: (project / name).read_text() for name in drafts} == drafts

    def verdicts(folder):
        runs = {day: file.read(folder / f"n{day}.jsonl") for day in (5, 6)}
        return {(d, r.id): (r.verdict, r.bugs) for d in runs for r in runs[d].records.values()}

    assert cli.main(["sweep", "--here", f"--sets={sets}", "--", "test_good.py"]) == 0
    assert verdicts(tmp_path) == verdicts(project / "sweep")


def test_a_bug_that_comes_and_goes_is_refused():
    runs = {
        torch: run_of(record("bug", verdict, "a/b#1"), record("control"), torch=torch)
        for torch, verdict in (("2.5.1", "known"), ("2.6.0", "fixed"), ("2.7.1", "known"))
    }
    (refusal,) = proof.weigh(runs).refusals
    assert "it shows on 2.5.1, 2.7.1 and not on 2.6.0" in refusal


def test_only_the_range_of_the_marker_in_question_is_rewritten():
    source = b'm("a/b#1", when="torch >= 0")\nm("a/b#2", when="torch>=0")\n'
    corrected = rewriting.with_ranges(source, {("a/b#1", "torch>=0"): ["torch<3", "torchao>=1"]})
    assert corrected == source.replace(b'"torch >= 0"', b'["torch<3", "torchao>=1"]')
    source = b'A = Bug("a/b#1")\nB = Bug("a/b#2")\nA.but(when="torch>=1")\nB.but(when="torch>=1")'
    corrected = rewriting.with_ranges(source, {("a/b#2", "torch>=1"): ["torch>=2"]})
    assert corrected == source.replace(b'B.but(when="torch>=1")', b'B.but(when="torch>=2")')
    with pytest.raises(ValueError, match=r"write when=\['torch<3'\] there"):
        rewriting.with_ranges(b'm("a/b#1", when=RANGE)', {("a/b#1", "torch>=0"): ["torch<3"]})


def test_a_skipped_case_gets_the_corrected_range_and_stays_skipped():
    skipped = record("bug", "skipped", "a/b#1")
    corrections = {("a/b#1", skipped.bugs[0].when): ["torch>=2.6"]}
    judged = proof.judged_again(skipped, run_of(skipped), corrections)
    assert (judged.verdict, judged.bugs[0].when) == ("skipped", "torch>=2.6")
