import os
import re
import runpy
import sysconfig

import pytest

import multirank
from multirank import cli, folders, installed
from multirank.bugs import marker, ranges

ROOT = folders.suite()
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@pytest.mark.slow
def test_the_examples_for_other_projects_run(project, monkeypatch):
    page = (ROOT / "docs" / "other-projects.md").read_text()
    (source,), (commands,) = (
        re.findall(f"(?s)```{kind}\n(.*?)```", page) for kind in ("python", "sh")
    )
    project.makepyfile(test_mine=source)
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    result = project.run("sh", "-ec", commands)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["known  you/project#12 *", "*1 passed, 1 xfailed*", "Nothing is worse."]
    )
    assert "you/project#12" in (project.path / "matrix.html").read_text()


@pytest.mark.slow
def test_the_examples_of_habits_on_a_rank_run(project):
    page = (ROOT / "docs" / "ranks.md").read_text()
    project.makepyfile(test_mine="\n".join(re.findall("(?s)```python\n(.*?)```", page)))
    project.runpytest_subprocess("--multirank-device=cpu").assert_outcomes(passed=3)


@pytest.mark.slow
def test_the_first_example_of_a_test_runs(project):
    page = (ROOT / "docs" / "writing-tests.md").read_text()
    project.makepyfile(test_mine=re.findall("(?s)```python\n(.*?)```", page)[0])
    project.runpytest_subprocess("--multirank-device=cpu").assert_outcomes(passed=1)


def anchors(page):
    headings = re.findall("(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_reference_has_every_public_name(pytestconfig):
    options = [f"--{name.replace('_', '-')}" for name in vars(pytestconfig.option)]
    for_our_own_commands = {"--multirank-preflight", "--multirank-reduce"}
    names = {
        *(f"multirank.{name}" for name in multirank.__all__),
        *(f"multirank {command}" for command in cli.COMMANDS),
        *(option for option in options if option.startswith("--multirank-")),
    }
    page = (ROOT / "docs" / "reference.md").read_text()
    assert {name for name in names if f"`{name}" not in page} == for_our_own_commands


RULES = runpy.run_path(str(ROOT / "tests" / "combinations" / "known_bugs.py"))["RULES"]
OF_MODELS = runpy.run_path(str(ROOT / "tests" / "architectures" / "architecture_bugs.py"))["BUGS"]
# A page's script is for the first of its bug's markers.
MARKS = reversed([*(rule.mark for rule in RULES), *(mark for *_, mark in OF_MODELS)])
UNREPORTED = {mark.args[0]: mark for mark in MARKS if mark.args[0].startswith("unreported/")}
OWN_ASSERTION = "AssertionError: (.* are not close|the names differ|only .* were converted)"


def for_a_script(mark):
    """A script has no oracle, so it shows a silent bug by an assertion."""
    return mark if "match" in mark.kwargs else mark(mismatch=None, match=OWN_ASSERTION)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=for_a_script(mark)) for bug, mark in UNREPORTED.items()]
)
def test_the_script_of_an_unreported_bug_shows_it_without_our_fixtures(torchrun, tmp_path, bug):
    page = (ROOT / marker.link(bug)).read_text()
    (script,) = re.findall("(?s)```python\n(.*?)```", page)
    assert "fixtures" not in script
    known = marker.parse(UNREPORTED[bug].args, UNREPORTED[bug].kwargs)
    if "transformers" in script and not ranges.locate(known.when, installed.version).inside:
        pytest.skip("its script is written for the releases that have the bug")
    (tmp_path / "repro.py").write_text(script)
    ranks = re.search(r"--nproc-per-node (\d+)", page)
    torchrun.script(tmp_path / "repro.py", nproc=int(ranks[1]) if ranks else 1)
