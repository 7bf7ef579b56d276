"""The matrix page, in headless Chromium."""

import json
import os
import shutil
import sysconfig
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright
from support import record, run_of

from multirank import cli, suite
from multirank.results import file, page

HOSTILE = "</script><img src=x onerror=\"document.title='hacked'\"> \x1b[31m$data {}"
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-quic")


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def tab(browser):
    tab, troubles = browser.new_page(), []
    tab.on("pageerror", lambda error: troubles.append(error))
    tab.on("request", lambda r: r.url.startswith("file:") or troubles.append(r.url))
    yield tab
    tab.close()
    assert troubles == []


@pytest.fixture
def show(tab, tmp_path):
    def open_page(*runs):
        (tmp_path / "matrix.html").write_text(page.render(runs, tmp_path), encoding="utf-8")
        tab.goto((tmp_path / "matrix.html").as_uri())
        return tab

    return open_page


@pytest.fixture(scope="module")
def page_of_the_stored_runs(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "matrix.html"
    stored = map(str, (suite.root() / "releases").glob("*.jsonl"))
    assert cli.main(["report", *stored, "-o", str(path)]) == 0
    return path


@pytest.fixture
def stored(tab, page_of_the_stored_runs):
    def open_page(**view):
        tab.goto(f"{page_of_the_stored_runs.as_uri()}#{urlencode(view)}")
        return tab

    return open_page


def texts(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def cells(tab, name, section="bugs"):
    return tab.locator(f"#{section} tr", has=tab.locator("th", has_text=name)).first.locator("td")


def column(tab, torch):
    return next(n for n, text in enumerate(texts(tab.locator("#head b"))) if text.endswith(torch))


def bugs_shown(tab):
    return [text.replace(" ", "") for text in texts(tab.locator("#bugs th b"))]


def test_cells_tell_verdicts_and_devices_apart_and_text_stays_text(show):
    known = record("t[a]", "known", "a/b#1", features=["ddp"], signature=HOSTILE)
    on_gpu = record("t[a]", "passed", "a/b#1", features=["ddp"], device="cuda")
    tab = show(
        run_of(known, record(HOSTILE.replace("/", ""), features=["tp"])),
        run_of(on_gpu, torch="2.4.0"),
        run_of(torch=HOSTILE),
    )
    assert {"\u25b2 known cpu", "\u2713 passed GPU"} < set(texts(cells(tab, "a/b#1")))
    cells(tab, "a/b#1").nth(column(tab, "2.7.1")).click()
    details = tab.locator("dialog")
    assert HOSTILE.replace("\x1b[31m", "") in details.inner_text()
    assert details.locator("a").first.get_attribute("href") == "https://github.com/a/b/issues/1"
    assert tab.locator("img").count() == 0
    assert tab.title() != "hacked"


@pytest.mark.slow
def test_filters_narrow_ten_thousand_tests_by_thirty_runs(show):
    records = [record(f"t[{n}]", features=["tp" if n % 4 else "ddp"]) for n in range(10_000)]
    failing = record("t[8]", "new", features=["ddp"], signature="E")
    tab = show(*[run_of(*records)] * 29, run_of(*records, failing))
    assert tab.locator("tbody tr").count() < 200  # the rest is drawn on demand
    tab.get_by_label("ddp", exact=True).check()
    assert "2500 of 10000 tests" in tab.get_by_role("status").inner_text()
    tab.get_by_label("verdict").select_option("new")
    assert "1 of 10000 tests" in tab.get_by_role("status").inner_text()


def test_the_filter_answers_as_recipe_does_and_no_partial_run_looks_clean(stored, capsys):
    tab = stored()
    for word in ("fsdp2", "float8"):
        tab.get_by_label(word, exact=True).check()
    capsys.readouterr()
    cli.main(["bugs", "--all", "--recipe=fsdp2 float8", "--json"])
    expected = [bug["id"] for bug in json.loads(capsys.readouterr().out)["bugs"]]
    assert sorted(bugs_shown(tab)) == sorted(expected)
    assert "\u25b3 in range, not run" in texts(cells(tab, "ao#3982"))
    assert tab.locator("#summary td.passed:not(.partial)").count() == 0
    assert any("partial" in text for text in texts(tab.locator("#head th")))


def test_a_release_is_easy_to_find_on_a_phone(stored, tab):
    tab.set_viewport_size({"width": 390, "height": 844})
    headings = texts(stored().locator("#head th"))[1:]
    assert len(set(headings)) == len(headings)
    assert column(tab, "2.16.0") == 0
    first = cells(tab, "ao#652").first
    assert first.bounding_box()["x"] + first.bounding_box()["width"] <= 390
    cells(tab, "ao#652").nth(column(tab, "2.7.1")).scroll_into_view_if_needed()
    assert 0 <= tab.locator("#bugs th", has_text="ao#652").first.bounding_box()["x"] < 30
    tab.locator("#releases summary").click()
    tab.locator("#releases label", has_text="2.7.1").first.click()
    assert tab.locator("#head b").count() == 1


def test_the_address_holds_the_view_and_the_open_cell(stored):
    tab = stored()
    tab.get_by_label("tp", exact=True).check()
    tab.get_by_label("search").fill("2420")
    cells(tab, "2420").first.click()
    before = tab.locator("dialog").inner_text(), bugs_shown(tab)
    for leave in (tab.reload, lambda: (tab.goto("about:blank"), tab.go_back())):
        leave()
        assert (tab.locator("dialog").inner_text(), bugs_shown(tab)) == before
        assert tab.get_by_label("tp", exact=True).is_checked()


def test_one_control_shows_only_what_differs(show):
    def run(bug, torch):
        same = [record(f"t[{n}]") for n in range(5)]
        return run_of(*same, record("t[x]", "known", bug, signature="E"), torch=torch)

    tab = show(run("a/b#1", "2.7.1"), run("a/b#2", "2.8.0"))
    tab.get_by_label("only what differs").check()
    assert texts(tab.locator("#tests th[scope=row]")) == ["t[x]"]


def test_a_bug_that_another_hides_has_a_word_of_its_own_outside_its_range(stored):
    tab = stored(search="3314")
    assert "out of range" in texts(cells(tab, "ao#3314"))[column(tab, "2.16.0")]


def test_a_cut_is_marked_and_the_cause_is_there(stored):
    tab = stored(search="torchtitan#1414")
    cells(tab, "torchtitan#1414").nth(column(tab, "2.7.1")).click()
    assert "Weights only load failed" in tab.locator("dialog").inner_text()
    assert tab.locator("dialog mark").count() > 0


@pytest.mark.parametrize(
    ("query", "bug"),
    [
        ("[rank3]: RuntimeError: expect_autograd_hooks_ INTERNAL ASSERT FAILED", "pytorch#143580"),
        ("https://github.com/pytorch/ao/issues/2586#issuecomment-1", "ao#2586"),
        ("pytorch/pytorch#22095", "transformers#14179"),
    ],
)
def test_a_search_finds_the_bug(stored, query, bug):
    assert [name.partition("/")[2] for name in bugs_shown(stored(search=query))] == [bug]


def test_the_table_is_one_tab_stop_and_the_focus_stays_in_view(stored):
    tab = stored()
    assert tab.locator("#table [tabindex='0'], #table a:not([tabindex])").count() == 1
    tab.get_by_role("button", name="tests", exact=True).click()
    for key in ("ArrowRight", *["ArrowUp"] * 12):
        tab.keyboard.press(key)
    head = tab.locator("#head th").first.bounding_box()
    assert tab.locator(":focus").bounding_box()["y"] >= head["y"] + head["height"] - 1
    tab.keyboard.press("Enter")
    assert tab.locator("dialog").is_visible()


@pytest.mark.slow
def test_a_rerun_command_from_the_page_runs_that_test(stored, project, monkeypatch):
    tab = stored(search="test_ao2586 eager")
    cells(tab, "ao2586", "tests").first.click()
    command = tab.locator("dialog .rerun").inner_text()
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    assert project.run("sh", "-c", f"{command} --multirank-results=again.jsonl").ret == 0
    (again,) = file.read(project.path / "again.jsonl").records.values()
    assert (again.id in command, again.verdict, again.launch) == (True, "passed", "cold")
