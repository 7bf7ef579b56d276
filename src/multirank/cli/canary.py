"""Compare a night's run with the last accepted one, and reduce and bisect what is new.

FOLDER is kept from night to night. It holds accepted.jsonl, which a run replaces only if nothing
is worse, so a regression stays red until it is mended or accepted. It also gets the last nights'
results, matrix.html, and report.md for a tracking issue.
Exit status: 0 for nothing worse, 1 for something worse, 2 for bad input.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from multirank import suite
from multirank.base.errors import BadInput
from multirank.bugs import ranges
from multirank.releases.candidates import REPOSITORIES
from multirank.results import diff, file, markdown, matrix, page, relay
from multirank.results.record import Run, Setting
from multirank.results.text import code

_NIGHTS_KEPT = 30
_NO_BASELINE = (
    "**There is no baseline.** This is the first night, or `accepted.jsonl` was lost. Nothing was "
    "compared, so a test that went missing, or met a known bug for the first time, does not show.\n"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="FILE")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--accept", action="store_true", help="accept this run though it is worse")
    parser.add_argument(
        "--require-baseline",
        action="store_true",
        help="fail, until a run is accepted, if FOLDER has lost accepted.jsonl",
    )
    parser.add_argument(
        "--bisect", type=int, default=2, metavar="N", help="failures to bisect (default: 2)"
    )
    parser.add_argument(
        "--reduce", type=int, default=10, metavar="N", help="failures to reduce (default: 10)"
    )
    parser.add_argument(
        "--outputs",
        type=Path,
        metavar="FILE",
        help="add the conclusion, torch's commit and the counts to this, such as $GITHUB_OUTPUT",
    )
    parser.add_argument("passed_on", nargs="*", metavar="-- BISECT_ARG")


def main(arguments: argparse.Namespace) -> int:
    tonight, folder = file.read(arguments.results), arguments.folder
    accepted = folder / "accepted.jsonl"
    # With no accepted run, every failure is new, and nothing can have gone missing.
    last = file.read(accepted) if accepted.exists() else Run(tonight.setting, {}, complete=True)
    found = diff.compare(last, tonight)
    if not last.records:
        found.other = []
        if arguments.require_baseline and not arguments.accept:
            found.problems.append("the baseline is lost: check this run, then accept it")
    is_accepted = not found.problems and (arguments.accept or not found.is_worse)
    report = [markdown.diff(found), code(matrix.describe(tonight)), ""]
    if not last.records:
        report.insert(0, _NO_BASELINE)
    try:
        if arguments.outputs:
            with arguments.outputs.open("a", encoding="utf-8") as outputs:
                outputs.write(relay.outputs(tonight, is_accepted))
        _publish(tonight, folder)
        if is_accepted:
            file.write(accepted, tonight if arguments.accept else _without_creep(tonight, last))
        (folder / "report.md").write_text("\n".join(report), encoding="utf-8")  # bisecting is slow
        report += _reductions(found, tonight.setting, arguments.reduce)
        if not is_accepted:
            report += _bisections(found, last.setting, tonight.setting, arguments)
        (folder / "report.md").write_text("\n".join(report), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{error.filename or folder}: {error.strerror}") from None
    print("\n".join(report))
    return int(not is_accepted)


def _without_creep(tonight: Run, last: Run) -> Run:
    """Each mismatch keeps its smallest size, or it could triple every night and stay green."""
    records = dict(tonight.records)
    for test, record in tonight.records.items():
        before = last.records.get(test)
        if before and before.bugs == record.bugs and before.mismatch_size and record.mismatch_size:
            size = min(before.mismatch_size, record.mismatch_size)
            records[test] = dataclasses.replace(record, mismatch_size=size)
    return dataclasses.replace(tonight, records=records)


def _publish(tonight: Run, folder: Path) -> None:
    nights = folder / "nights"
    file.write(nights / f"{re.sub(r'[^0-9T]', '', tonight.setting.started)}.jsonl", tonight)
    paths = sorted(nights.glob("*.jsonl"))
    for path in paths[:-_NIGHTS_KEPT]:
        path.unlink()
    runs = [file.read(path) for path in paths[-_NIGHTS_KEPT:]]
    (folder / "matrix.html").write_text(page.render(runs), encoding="utf-8")


def _reductions(found: diff.Diff, setting: Setting, most: int) -> Iterator[str]:
    """The quickest cell of each group of new failures in the grid."""
    broken = [*filter(_fails_anew, found.worse), *found.found]
    cells = [c for c in broken if c.test.startswith(suite.GRID) and c.new and c.new.signature]
    for test in map(_quickest, diff.grouped(cells)[:most]):
        command = [sys.executable, "-m", "multirank", "reduce", f"--device={setting.device}"]
        command += [f"--seed={setting.seed}", f"--nproc={setting.nproc}", "--", test]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        yield from (f"#### Reduction of {code(test, 200)}", "")
        if done.returncode == 2:
            yield "- it could not be reduced: the job's log says why"
        yield from (f"- {code(line, 300)}" for line in done.stdout.splitlines()[-2:])
        yield ""


def _quickest(group: list[diff.Change]) -> str:
    return min(group, key=lambda change: change.new.duration if change.new else 0).test


def _bisections(
    found: diff.Diff, old: Setting, new: Setting, arguments: argparse.Namespace
) -> Iterator[str]:
    """The quickest test of each group. Packages are tried in turn, the others held at tonight's."""
    broken = [change for change in found.worse if _fails_anew(change)]
    for test in map(_quickest, diff.grouped(broken)[: arguments.bisect]):
        yield from (f"#### Bisection of {code(test)}", "")
        for package in REPOSITORIES:
            good, bad = old.versions.get(package), new.versions.get(package)
            if not good or not bad or good == bad:
                continue
            try:
                good, bad = (ranges.version_of(package, text).public for text in (good, bad))
            except ranges.BadVersion as error:
                yield f"- {code(f'not bisected: {error}')}"
                continue
            command = [sys.executable, "-m", "multirank", "bisect", f"--package={package}"]
            command += [f"--good={good}", f"--bad={bad}", *_as_it_ran(new)]
            command += [*arguments.passed_on, "--", test]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            if done.returncode == 2:
                yield f"- {package} could not be bisected: the job's log says why"
            yield from (f"- {code(line, 700)}" for line in done.stdout.splitlines())
            if done.returncode == 0:
                break
        yield ""


def _fails_anew(change: diff.Change) -> bool:
    """Bisection goes by signatures, so it cannot find where a mismatch grew."""
    old, new = change.old, change.new
    if old is None or new is None or not new.signature:
        return False
    return not diff.is_same_failure(old.signature, new.signature)


def _as_it_ran(setting: Setting) -> Iterator[str]:
    if setting.seed:
        yield f"--pytest-arg=--multirank-seed={setting.seed}"
    if setting.nproc != Setting.nproc:
        yield f"--pytest-arg=--multirank-nproc={setting.nproc}"
