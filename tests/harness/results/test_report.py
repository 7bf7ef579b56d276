"""`multirank report`, and results as Markdown."""

import json

from support import record, run_of, saved

from multirank import cli
from multirank.results import markdown

HOSTILE = "\x1b[31m<img src=x onerror=alert(1)> `a` | [x](y) @someone\n::error::x ##[error]y"


def test_in_markdown_it_stays_inside_one_code_span():
    text = markdown.summary(run_of(record("t", "new", signature=HOSTILE)))
    span = "`` <img src=x onerror=alert(1)> `a` \u00a6 [x](y) @someone ::error::x ## [error]y ``"
    assert f"- **new** (1) {span}\n" in text


def test_the_markdown_matrix_and_durations(tmp_path):
    known = record("t", "known", "a/b#1", features=["ddp"], duration=2.5, signature="E")
    runs = [
        saved(
            tmp_path / "a", run_of(record("t", "passed", "a/b#1", device="cuda"), torch="2.10.0")
        ),
        saved(tmp_path / "b", run_of(known, torch="2.9.0")),
        saved(tmp_path / "c", run_of(record("t", "skipped", "a/b#1"), torch="2.1.0", torchao=None)),
    ]
    assert cli.main(["report", *runs, "-o", str(tmp_path / "m.md")]) == 0
    link = "https://github.com/a/b/issues/1"
    assert (tmp_path / "m.md").read_text().splitlines()[:3:2] == [
        "| bug | `torch 2.1.0` | `torch 2.9.0, ao 0.11.0` | `torch 2.10.0, ao 0.11.0` |",
        f"| [`a/b#1`]({link}) | skipped | known (`cpu`) | passed (`cuda`) |",
    ]
    assert cli.main(["report", *runs[1:], "-o", str(tmp_path / "d.json")]) == 0
    assert json.loads((tmp_path / "d.json").read_text()) == {"t": 2.5}
    assert cli.main(["report", *runs, "-o", runs[0]]) == 2
