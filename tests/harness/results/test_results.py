"""The results file, and the commands that read it."""

import gzip
import os
import subprocess

import pytest
from support import record, run_of, saved

from multirank import cli, suite
from multirank.results import audit, diff, file

HOSTILE = "\x1b[31m<img src=x onerror=alert(1)> `a` | [x](y) @someone\n::error::x ##[error]y"

# As version 1 was released. Every later release must read it.
VERSION_1 = """\
{"format":"multirank-results","version":1,"started":"2026-12-25T10:00:00+00:00",\
"versions":{"torch":"2.7.1","torchao":null},"device":"cpu","backend":"gloo","torch_commit":"e2d1",\
"machine":"Linux x86_64","cores":2,"gpus":[],"nproc":2,"sweep":""}
{"id":"t.py::a","verdict":"known","bugs":[{"id":"a/b#1","when":"torch>=2.5","verdict":"known"}],\
"features":["ddp"],"device":"cpu","backend":"gloo","launch":"warm","duration":1.5,"signature":"E"}
{"id":"t.py::b","verdict":"skipped","skip_reason":"needs torchao"}
{"complete":true}
"""


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        gzip.compress(VERSION_1.encode()),
    ],
    ids=["plain", "windows", "powershell", "gzip"],
)
def test_version_1_opens_whole(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    file.write(tmp_path / "out", file.read(tmp_path / "in"))
    assert (tmp_path / "out").read_text() == VERSION_1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "the file is empty"),
        (VERSION_1[:-40], "cut short in line 3"),
        (VERSION_1.replace('"version":1', '"version":2'), "version 2 is newer than 1"),
        ("<testsuite/>", "not a multirank results file"),
        ('{"tests": []}', "not a multirank results file"),
        (VERSION_1.replace('"skipped"', '"great"'), "line 3: 'great' is not a verdict"),
        (VERSION_1.replace('["ddp"]', "7"), "line 2: Expected `array`, got `int` - at `features`"),
        (VERSION_1 * 2, "line 5: a second run starts here"),
        (None, "No such file"),
    ],
)
@pytest.mark.parametrize("command", ["diff", "report"])
def test_a_bad_file_is_named_with_its_cause(tmp_path, capsys, command, content, cause):
    path = tmp_path / "bad.jsonl"
    if content is not None:
        path.write_text(content)
    assert cli.main([command, str(path), str(path)]) == 2
    said = capsys.readouterr().err
    assert f"{path}: " in said
    assert cause in said


def verdict(name, **more):
    failing = name in ("known", "new", "changed", "regressed")
    return name and record("t", name, **{"signature": "E: 1" if failing else "", **more})


@pytest.mark.parametrize(
    ("old", "new", "direction"),
    [
        ("passed", "passed", None),
        ("known", "known", None),
        ("new", "new", None),
        ("skipped", "skipped", None),
        ("passed", "known", "worse"),
        ("passed", "new", "worse"),
        ("known", "changed", "worse"),
        ("passed", "skipped", "worse"),
        ("new", "skipped", "worse"),
        ("known", None, "worse"),
        (None, "new", "worse"),
        ("skipped", "error", "worse"),
        ("known", "fixed", "better"),
        ("new", "known", "better"),
        (None, "known", "other"),
        ("skipped", "passed", "other"),
    ],
)
def test_which_changes_are_worse(old, new, direction):
    runs = (run_of(record("other"), *filter(None, [verdict(name)])) for name in (old, new))
    found = diff.compare(*runs)
    assert [d for d in ("worse", "better", "other") if getattr(found, d)] == [direction] * bool(
        direction
    )
    assert found.is_worse == (direction == "worse")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (run_of(verdict("new")), run_of(verdict("new", signature="Other"))),
        (run_of(verdict("passed", device="cuda")), run_of(verdict("passed"))),
        (run_of(verdict("passed")), run_of(verdict("passed"), complete=False)),
        (run_of(), run_of()),
        (run_of(verdict("skipped")), run_of(verdict("skipped"))),
    ],
    ids=["another failure", "left the GPU", "incomplete", "empty", "all skipped"],
)
def test_so_are_these(old, new):
    assert diff.compare(old, new).is_worse


def test_diff_groups_by_signature_and_keeps_text_as_text(tmp_path, capsys):
    old = saved(tmp_path / "old", run_of(record("a"), record("b"), record("::c")))
    failures = [record(n, "new", signature=f"E: size {size}") for n, size in (("a", 8), ("b", 16))]
    new = run_of(*failures, record("::c", "new", signature=HOSTILE), torch="2.8.0")
    assert cli.main(["diff", old, old]) == 0
    assert cli.main(["diff", old, saved(tmp_path / "new", new)]) == 1
    said = capsys.readouterr().out
    assert "torch 2.7.1 -> 2.8.0\nworse: passed -> new (2) E: size 8\n  - a\n  - b\n" in said
    assert "\x1b" not in said
    assert "##[" not in said
    assert not any(line.lstrip().startswith("::") for line in said.splitlines())


@pytest.mark.parametrize(
    ("other", "gpus", "status"),
    [
        (record("t", "skipped", skip_reason="needs 4 GPUs, and 2 are visible"), 2, 1),
        (record("t", "skipped", device="cuda", skip_reason=f"{audit.NO_FLOAT8} here"), 2, 0),
        (record("t.py", "error", device=None, signature="ImportError"), 2, 1),
        (record("t", "skipped", skip_reason="needs 2 GPUs, and 1 are visible"), 2, 1),
        (record("t", "skipped", skip_reason="this torchao has no X"), 2, 0),
        (record("u", "skipped", skip_reason="this torchao has no X"), 2, 1),
        (record("o", "skipped", skip_reason="CPU offload needs a GPU"), 2, 1),
        (record("t", device="cpu"), 2, 1),
        (record("t", device="cuda"), 4, 1),
    ],
)
def test_audit_accepts_only_the_skips_that_are_explained(tmp_path, other, gpus, status):
    reasons = {"t": "this torchao has no X", "o": "CPU offload needs a GPU"}
    sweep = run_of(*(record(name, "skipped", skip_reason=why) for name, why in reasons.items()))
    run = run_of(record("a", device="cuda"), other, gpus=["H100"] * 2, torch="2.7.1+cu128")
    paths = saved(tmp_path / "run", run), saved(tmp_path / "sweep", sweep)
    assert cli.main(["audit", paths[0], f"--gpus={gpus}", "--sweep", paths[1]]) == status


def test_a_regression_stays_red_until_it_is_mended_or_accepted(tmp_path):
    def night(day, name, *options, complete=True):
        run = run_of(verdict(name), started=f"2026-01-0{day}T00:00:00+00:00", complete=complete)
        return cli.main(["canary", saved(tmp_path / "r", run), str(tmp_path / "kept"), *options])

    assert [night(1, "passed"), night(2, "new"), night(3, "new")] == [0, 1, 1]
    assert "passed -> new" in (tmp_path / "kept" / "report.md").read_text()
    assert night(4, "new", "--accept", complete=False) == 1
    assert [night(5, "new", "--accept"), night(6, "new"), night(7, "passed")] == [0, 0, 0]
    assert (tmp_path / "kept" / "matrix.html").read_text().count('"about"') == 7


@pytest.mark.parametrize(
    ("existing", "result", "calls"),
    [
        ("", "success", []),
        ("", "failure", ["label create", "issue create"]),
        ("7", "failure", ["issue edit", "issue reopen"]),
        ("7", "success", ["issue edit", "issue close"]),
    ],
)
def test_there_is_one_tracking_issue(tmp_path, existing, result, calls):
    gh = f'#!/bin/sh\n[ "$2" = list ] && echo "{existing}" || echo "$1 $2" >> calls\n'
    (tmp_path / "gh").write_text(gh)
    (tmp_path / "gh").chmod(0o755)
    (tmp_path / "calls").touch()
    (tmp_path / "report.md").write_text("$(touch ran) `touch ran`")
    variables = dict.fromkeys(("GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"), "x")
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    script = suite.root() / ".github" / "actions" / "track" / "track-issue"
    subprocess.run([script, result, "report.md"], cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "calls").read_text().splitlines() == calls
    assert not (tmp_path / "ran").exists()
