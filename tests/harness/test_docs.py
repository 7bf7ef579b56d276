import dataclasses
import os
import re
import sysconfig

import pytest

import multirank
from fixtures import bugs
from fixtures.grid import axes
from multirank import cli, recipe, suite
from multirank.base import installed
from multirank.bugs import marker, ranges

ROOT = suite.root()
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def examples(heading, kind="python"):
    """The blocks of code under a heading of writing-tests.md, its subsections included."""
    page = (ROOT / "docs" / "writing-tests.md").read_text()
    section = re.search(rf"(?ms)^(##+) {re.escape(heading)}$(.*?)(?=^(?:##|\1) |\Z)", page)
    return re.findall(f"(?s)```{kind}\n(.*?)```", section[2])


@pytest.mark.parametrize(
    ("heading", "count"),
    [("The `torchrun` fixture", 1), ("Code on a rank", 3), ("In another project", 1)],
)
def test_the_examples_that_the_slow_tests_run_are_found(heading, count):
    assert len([compile(source, heading, "exec") for source in examples(heading)]) == count


@pytest.mark.slow
def test_the_examples_for_other_projects_run(project, monkeypatch):
    (source,), (commands,) = (examples("In another project", kind) for kind in ("python", "sh"))
    project.makepyfile(test_mine=source)
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    result = project.run("sh", "-ec", commands)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["known  you/project#12 *", "*1 passed, 1 xfailed*", "Nothing is worse."]
    )
    assert "you/project#12" in (project.path / "matrix.html").read_text()


@pytest.mark.slow
def test_the_examples_of_code_on_a_rank_run(project):
    project.makepyfile(test_mine="\n".join(examples("Code on a rank")))
    project.runpytest_subprocess("--multirank-device=cpu").assert_outcomes(passed=3)


@pytest.mark.slow
def test_the_first_example_of_a_test_runs(project):
    project.makepyfile(test_mine=examples("The `torchrun` fixture")[0])
    project.runpytest_subprocess("--multirank-device=cpu").assert_outcomes(passed=1)


def test_the_example_of_a_bug_is_that_of_its_report():
    (source,) = examples("Declaring a bug")
    report = ROOT / "tests" / "issues" / "test_pytorch143580_static_graph.py"
    assert source in report.read_text()


def test_the_manual_has_every_word_of_a_recipe_and_its_spellings_are_real():
    page = (ROOT / "docs" / "known-bugs.md").read_text()
    section = page.partition("## Writing a recipe")[2].partition("\n## ")[0]
    assert {w for w in recipe.WORDS if f"`{w}`" not in section} <= set(recipe.GRIDS_OWN)
    one, other = re.search("(?s)```\n(.*?)```", section)[1].splitlines()
    assert recipe.Recipe.parse(one) == recipe.Recipe.parse(other)
    assert recipe.Recipe.parse(" ".join(re.findall(r"(?m)\|([^|]*`) \|$", section)))


def test_the_manual_has_every_value_of_the_grid_and_every_field_of_a_bug():
    page = (ROOT / "docs" / "what-is-tested.md").read_text()
    assert [v.id for v in axes.VALUES.values() if v.words and f"`{v.id}`" not in page] == []
    page = (ROOT / "docs" / "writing-tests.md").read_text()
    assert [f.name for f in dataclasses.fields(marker.Bug) if f"`{f.name}`" not in page] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name})" not in readme
    ] == []


def anchors(page):
    headings = re.findall("(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name(pytestconfig):
    options = [f"--{name.replace('_', '-')}" for name in vars(pytestconfig.option)]
    names = {
        *(f"multirank.{name}" for name in multirank.__all__),
        *(f"multirank {command}" for command in cli.COMMANDS),
        *(option for option in options if option.startswith("--multirank-")),
    }
    page = (ROOT / "docs" / "reference.md").read_text()
    assert {name for name in names if f"`{name}" not in page} == set()


# A page's script is for the first way in which its bug shows.
REGISTERED = reversed([*bugs.OF_RECIPES, *bugs.OF_MODELS])
UNREPORTED = {bug.id: bug for bug in REGISTERED if bug.id.startswith("unreported/")}
OWN_ASSERTION = "AssertionError: (.* are not close|the names differ|only .* converted|no graph was)"


def for_a_script(bug):
    """A script has no oracle, so it shows a silent bug by an assertion."""
    return marker.expect(bug if bug.match else bug.but(mismatch=None, match=OWN_ASSERTION))


@pytest.mark.slow
@pytest.mark.parametrize(
    "bug", [pytest.param(name, marks=for_a_script(bug)) for name, bug in UNREPORTED.items()]
)
def test_the_script_of_an_unreported_bug_shows_it_without_our_fixtures(torchrun, tmp_path, bug):
    page = (ROOT / marker.link(bug)).read_text()
    (script,) = re.findall("(?s)```python\n(.*?)```", page)
    assert "fixtures" not in script
    is_live = ranges.locate(UNREPORTED[bug].requirements, installed.version).inside
    if "transformers" in script and not is_live:
        pytest.skip("its script is written for the releases that have the bug")
    (tmp_path / "repro.py").write_text(script)
    ranks = re.search(r"--nproc-per-node (\d+)", page)
    torchrun.script(tmp_path / "repro.py", nproc=int(ranks[1]) if ranks else 1)
