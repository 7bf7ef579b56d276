"""The matrix page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import record, run_of

from multirank.results import page

HOSTILE = "</script><img src=x onerror=\"document.title='hacked'\"> \x1b[31m$data {}"
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-quic")


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    tab, troubles = browser.new_page(), []
    tab.on("pageerror", lambda error: troubles.append(error))
    tab.on("request", lambda r: r.url.endswith("matrix.html") or troubles.append(r.url))

    def open_page(*runs):
        (tmp_path / "matrix.html").write_text(page.render(runs), encoding="utf-8")
        tab.goto((tmp_path / "matrix.html").as_uri())
        return tab

    yield open_page
    tab.close()
    assert troubles == []


def row(tab, name):
    cells = tab.locator("tr", has=tab.get_by_role("rowheader", name=name, exact=True)).locator("td")
    return [" ".join(text.split()) for text in cells.all_inner_texts()], cells


def test_cells_tell_verdicts_and_devices_apart_in_words_and_open(show):
    known = record("t[a]", "known", "a/b#1", features=["ddp"], signature=HOSTILE)
    tab = show(
        run_of(known, record(HOSTILE.replace("/", ""), features=["tp"])),
        run_of(record("t[a]", "passed", "a/b#1", features=["ddp"], device="cuda")),
        run_of(record("t[a]", "skipped", "a/b#1", features=["ddp"], skip_reason="why")),
        run_of(torch=HOSTILE),
    )
    texts, cells = row(tab, "a/b#1")
    assert texts == ["▲ known cpu", "✓ passed GPU", "⊘ skipped", "not run"]
    cells.first.click()
    details = tab.locator("dialog")
    assert HOSTILE.replace("\x1b[31m", "") in details.inner_text()
    assert "multirank run 't[a]' --multirank-launch=cold" in details.inner_text()
    assert details.locator("a").get_attribute("href") == "https://github.com/a/b/issues/1"
    assert tab.locator("img").count() == 0
    assert tab.title() != "hacked"


def test_filters_narrow_ten_thousand_tests_by_thirty_runs(show):
    records = [record(f"t[{n}]", features=["tp" if n % 4 else "ddp"]) for n in range(10_000)]
    failing = record("t[8]", "new", features=["ddp"], signature="E")
    tab = show(*[run_of(*records)] * 29, run_of(*records, failing))
    assert tab.locator("tbody tr").count() < 200  # the rest is drawn on demand
    tab.get_by_label("ddp").check()
    assert tab.get_by_role("status").inner_text() == "2500 of 10000 tests"
    tab.get_by_label("verdict").select_option("new")
    assert tab.get_by_role("status").inner_text() == "1 of 10000 tests"
    assert row(tab, "ddp")[0][-2:] == ["✓2500 cpu", "✗1 ✓2499 cpu"]
