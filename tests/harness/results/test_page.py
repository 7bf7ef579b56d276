"""The matrix page, in headless Chromium."""

import functools
import http.server
import io
import json
import os
import shutil
import sysconfig
import threading
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright
from support import MODEL_NAMES, record, run_of

from multirank import cli, suite
from multirank.bugs import entries
from multirank.bugs.logs import Log
from multirank.catalogue.diagnosis import Diagnosis
from multirank.results import file, page

HOSTILE = "</script><img src=x onerror=\"document.title='hacked'\"> \x1b[31m$data {}"
PASTED = (
    '[rank0]: Traceback (most recent call last): [rank0]:   File "{}", line 9, in step '
    "[rank0]: RuntimeError: aten.lt.Tensor: got mixed torch.Tensor and DTensor"
)
LOCAL = ("file:", "http://127.0.0.1:")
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
    tab.on("request", lambda r: r.url.startswith(LOCAL) or troubles.append(r.url))
    yield tab
    tab.close()
    assert troubles == []


@pytest.fixture
def show(tab, tmp_path):
    def open_page(*runs):
        (tmp_path / "matrix.html").write_text(page.render(runs), encoding="utf-8")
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


def summary(tab, torch):
    return texts(tab.locator("#summary td"))[column(tab, torch)]


def test_a_recipe_leads_with_the_releases_on_which_it_works(stored):
    tab = stored()
    for word in ("fsdp2", "float8"):
        tab.get_by_role(
            "group", name="precision" if word == "float8" else "parallelism"
        ).get_by_label(word, exact=True).check()
    assert "float8: torchao's float8 training" in tab.locator("#ticked").inner_text()
    assert summary(tab, "2.16.0").startswith("\u2713 works")
    assert summary(tab, "2.16.0").endswith("cpu")
    assert "could not be tested" in summary(tab, "2.1.0")
    assert "float8" in tab.locator("#bugs th[scope=row]").first.inner_text()
    tab.get_by_label("every run").check()
    assert "\u25b3 in range, not run" in texts(cells(tab, "ao#3982"))


def test_it_starts_with_a_column_for_each_minor_release_and_only_partial_runs_say_so(stored):
    tab = stored()
    minors = [text.split(".")[1] for text in texts(tab.locator("#head b"))]
    assert minors == [str(minor) for minor in range(int(minors[0]), 0, -1)]
    heads = texts(tab.locator("#head th"))[1:]
    assert ["partial" in heads[column(tab, v)] for v in ("2.16.0", "2.7.1", "2.1.0")] == [0, 0, 1]


def test_a_model_gets_its_own_answer_on_each_release(stored):
    tab = stored(recipe="tp", search="Qwen/Qwen3-8B")
    assert summary(tab, "2.16.0").startswith("\u2713 works")
    assert summary(tab, "2.9.1").startswith("\u25b2 fails wrong numbers, silently plan-unreduced")
    assert "Apertus" not in tab.locator("#bugs").inner_text()
    tab.locator("#summary td").nth(column(tab, "2.9.1")).click()
    assert "q_norm.weight" in tab.locator("dialog").inner_text()


def test_the_summary_counts_the_tests_that_met_a_bug(stored):
    tab = stored(recipe="tp", search="Llama 3", rows=1000)
    place = column(tab, "2.7.1") + 2
    failing = tab.locator(f"#tests td.known:nth-child({place})").count()
    assert failing > 0
    assert f" {failing} of " in summary(tab, "2.7.1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "model"),
    [
        *[
            (words, "")
            for words in ("fsdp2 float8", "fsdp2 tp compile", "tp nosp", "ddp mixed bf16")
        ],
        *[("fsdp2 adamw8bit bf16 resume", ""), ("pipeline accumulate", ""), ("", "gemma-3")],
        *[("tp", "Llama 3"), ("tp", "DeepSeek-V3"), ("fsdp2 float8", "Mixtral-8x7B")],
    ],
)
def test_the_page_answers_as_bugs_does(stored, capsys, words, model):
    tab = stored(recipe=words, search=model)
    capsys.readouterr()
    options = [f"--recipe={words}"] * bool(words) + [f"--model={model}"] * bool(model)
    cli.main(["bugs", "--all", "--json", *options])
    answer = json.loads(capsys.readouterr().out)
    assert bugs_shown(tab) == [bug["id"] for bug in answer["bugs"]]
    for text, one in zip(texts(tab.locator("#summary td")), answer["releases"], strict=bool(words)):
        assert text.lstrip("\u2713\u25b2\u2298 ").startswith(one["state"])
        assert all(bug.partition("/")[2] in text for bug in one["bugs"])


def test_the_page_reads_a_models_name_as_bugs_does(stored):
    script = (
        "names => names.map((name) => searchFor(name)).map((one) => one.isJob && one.models[0])"
    )
    assert stored().evaluate(script, list(MODEL_NAMES)) == list(MODEL_NAMES.values())


@pytest.mark.slow
def test_the_page_matches_every_stored_error_as_explain_does(stored):
    records = (r for path in suite.stored_runs() for r in file.read(path).records.values())
    errors = sorted({r.signature for r in records if r.signature and not r.mismatch_size})
    script = (
        "errors => errors.map((one) => [...matchesOf(one)].map(([bug, sure]) => [bug.id, sure]))"
    )
    known = list(entries.load().values())
    for error, found in zip(errors, stored().evaluate(script, errors), strict=True):
        matches = Diagnosis(Log(io.StringIO(error)), known, {}).matches
        assert dict(found) == {match.entry.id: match.sure for match in matches}, error


def test_a_silent_bugs_entry_shows_its_mismatch_and_no_cause(stored):
    tab = stored(search="pytorch#191113")
    cells(tab, "pytorch#191113").first.click()
    silent = tab.locator("dialog article", has_text="Mismatch:")
    assert "the gradient of" in silent.first.inner_text()
    assert not any("Cause" in text for text in texts(silent))


def test_an_unreported_bugs_text_and_script_open_from_a_served_page(tab, page_of_the_stored_runs):
    folder = page_of_the_stored_runs.parent
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        tab.goto(f"http://127.0.0.1:{server.server_port}/matrix.html#search=low-bit-full-state")
        tab.locator("#bugs a").first.click()
        tab.reload()
        server.shutdown()
    assert "We found no upstream report" in tab.locator("dialog").inner_text()
    script = tab.locator("dialog .script").inner_text()
    assert script.startswith("import torch")
    assert script in (suite.root() / "docs/unreported/low-bit-full-state.md").read_text()


def test_back_closes_an_entry_and_closing_leaves_no_step_behind(stored):
    tab = stored(search="2420")
    address = tab.url
    for close in (tab.go_back, lambda: tab.keyboard.press("Escape")):
        cells(tab, "2420").first.click()
        assert tab.locator("dialog").is_visible()
        close()
        tab.locator("dialog").wait_for(state="hidden")
        tab.wait_for_url(address)
    tab.go_back()
    assert tab.url == "about:blank"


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


def test_a_cut_is_marked_and_no_pattern_is_shown(stored):
    tab = stored(search="torchtitan#1414")
    cells(tab, "torchtitan#1414").nth(column(tab, "2.7.1")).click()
    assert "CheckpointException" in tab.locator("dialog").inner_text()
    assert ".*" not in tab.locator("dialog").inner_text()
    assert tab.locator("dialog mark").count() > 0


@pytest.mark.parametrize(
    ("query", "bug"),
    [
        ("[rank3]: RuntimeError: expect_autograd_hooks_ INTERNAL ASSERT FAILED", "pytorch#143580"),
        ("https://github.com/pytorch/ao/issues/2586#issuecomment-1", "ao#2586"),
        ("pytorch/pytorch#22095", "transformers#14179"),
        ("FSDP+TP sharding does not support uneven sharding", "pytorch#150490"),
        ("KeyError: 'input_ids'", ""),
        (PASTED.format("/env/site-packages/torchao/optim/adam.py"), "ao#2296"),
        (PASTED.format("/home/me/optim/train.py"), ""),
    ],
)
def test_a_search_finds_the_bug(stored, query, bug):
    assert [name.partition("/")[2] for name in bugs_shown(stored(search=query))] == bug.split()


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
    tab.get_by_role("button", name="Copy the command").press("Enter")
    tab.get_by_text("Copied.").wait_for()
    tab.keyboard.press("Escape")
    tab.get_by_label("search").fill("")
    tab.get_by_label("search").press("ControlOrMeta+V")
    command = tab.get_by_label("search").input_value()
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    assert project.run("sh", "-c", f"{command} --multirank-results=again.jsonl").ret == 0
    (again,) = file.read(project.path / "again.jsonl").records.values()
    assert (again.id in command, again.verdict, again.launch) == (True, "passed", "cold")
