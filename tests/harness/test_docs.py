import os
import re
import runpy
import sysconfig

import pytest

from multirank import folders
from multirank.bugs import marker

ROOT = folders.suite()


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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https://)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


RULES = runpy.run_path(str(ROOT / "tests" / "combinations" / "known_bugs.py"))["RULES"]
UNREPORTED = {r.mark.args[0]: r.mark for r in RULES if r.mark.args[0].startswith("unreported/")}


@pytest.mark.slow
@pytest.mark.parametrize("bug", [pytest.param(bug, marks=mark) for bug, mark in UNREPORTED.items()])
def test_the_script_of_an_unreported_bug_shows_it_without_our_fixtures(torchrun, tmp_path, bug):
    (script,) = re.findall("(?s)```python\n(.*?)```", (ROOT / marker.link(bug)).read_text())
    assert "fixtures" not in script
    (tmp_path / "repro.py").write_text(script)
    torchrun.script(tmp_path / "repro.py")
