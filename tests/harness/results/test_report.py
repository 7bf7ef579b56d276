"""`multirank report`, and results as Markdown."""

import gzip
import json
import os
import resource
import subprocess
import sys

import pytest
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
    assert (tmp_path / "m.md").read_text().splitlines()[6:9:2] == [
        "| bug | `torch 2.10.0, torchao 0.11.0, cpu` | `torch 2.9.0, torchao 0.11.0, cpu` "
        "| `torch 2.1.0, no torchao, cpu` |",
        f"| [`a/b#1`]({link})<br>`E` | passed (`cuda`) | known (`cpu`) | skipped |",
    ]
    assert cli.main(["report", *runs[1:], "-o", str(tmp_path / "d.json")]) == 0
    assert json.loads((tmp_path / "d.json").read_text()) == {"t": 2.5}
    assert cli.main(["report", *runs, "-o", runs[0]]) == 2


@pytest.mark.parametrize("suffix", [".json", ".md", ".html"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["itself", "soft", "hard"])
def test_an_input_is_never_the_output(tmp_path, capsys, link, suffix):
    source = output = tmp_path / f"x{suffix}"
    saved(source, run_of(record("t")))
    before = source.read_bytes()
    if link:
        link(source, output := tmp_path / f"y{suffix}")
    assert cli.main(["report", str(source), "-o", str(output)]) == 2
    assert "it is one of the files to read" in capsys.readouterr().err
    assert source.read_bytes() == before


@pytest.mark.parametrize("change", [bytes, gzip.compress, lambda data: data[:-9]])
def test_nor_is_any_other_results_file(tmp_path, capsys, change):
    source, other = tmp_path / "a.json", tmp_path / "b.json"
    saved(source, run_of(record("t")))
    other.write_bytes(before := change(source.read_bytes()))
    assert cli.main(["report", "-o", str(other), str(source)]) == 2
    assert "it is a results file" in capsys.readouterr().err
    assert other.read_bytes() == before


def test_a_write_that_fails_halfway_keeps_the_old_page(tmp_path):
    saved(tmp_path / "a", run_of(record("t")))
    (tmp_path / "matrix.html").write_text("old")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "multirank", "report", "a"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.stderr == "multirank: -o matrix.html: File too large; nothing was replaced\n"
    assert done.returncode == 2
    assert (tmp_path / "matrix.html").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["a", "matrix.html"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [("a/m.md", "Not a directory"), ("folder.md", "Is a directory")],
)
def test_an_output_that_cannot_be_written_gets_a_sentence(tmp_path, capsys, output, cause):
    source = saved(tmp_path / "a", run_of(record("t")))
    (tmp_path / "folder.md").mkdir()
    assert cli.main(["report", source, "-o", str(tmp_path / output)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
@pytest.mark.parametrize(("locked", "mode"), [(".", 0o500), ("m.md", 0o400)])
def test_so_does_one_without_permission(tmp_path, capsys, locked, mode):
    source = saved(tmp_path / "a", run_of(record("t")))
    (tmp_path / "m.md").write_text("old")
    (tmp_path / locked).chmod(mode)
    assert cli.main(["report", source, "-o", str(tmp_path / "m.md")]) == 2
    assert "Permission denied" in capsys.readouterr().err
    assert (tmp_path / "m.md").read_text() == "old"


def test_a_replaced_output_keeps_its_link_and_its_mode(tmp_path):
    source = saved(tmp_path / "a", run_of(record("t", duration=1.5)))
    (tmp_path / "real.json").write_text("{}")
    (tmp_path / "real.json").chmod(0o640)
    (tmp_path / "link.json").symlink_to("real.json")
    assert cli.main(["report", source, "-o", str(tmp_path / "link.json")]) == 0
    assert json.loads((tmp_path / "real.json").read_text()) == {"t": 1.5}
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o640
