"""Judge a night's run against the last accepted one, bisect what is new, and publish the matrix.

FOLDER is kept from night to night. It holds accepted.jsonl, which a run replaces only if nothing
is worse, so a regression stays red until it is mended or accepted. It also gets the last nights'
results, matrix.html, and report.md for a tracking issue.
Exit status: 0 for nothing worse, 1 for something worse, 2 for bad input.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from multirank.errors import BadInput
from multirank.releases.candidates import REPOSITORIES
from multirank.results import diff, file, markdown, matrix, page
from multirank.results.record import Run, Setting
from multirank.results.text import code

_NIGHTS_KEPT = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="FILE")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--accept", action="store_true", help="accept this run though it is worse")
    parser.add_argument(
        "--bisect", type=int, default=2, metavar="N", help="failures to bisect (default: 2)"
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
    is_accepted = not found.problems and (arguments.accept or not found.is_worse)
    report = [markdown.diff(found), code(matrix.describe(tonight)), ""]
    try:
        _publish(tonight, folder)
        if is_accepted:
            file.write(accepted, tonight)
        (folder / "report.md").write_text("\n".join(report), encoding="utf-8")  # bisecting is slow
        if not is_accepted:
            report += _bisections(found, last.setting, tonight.setting, arguments)
        (folder / "report.md").write_text("\n".join(report), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None
    print("\n".join(report))
    return int(not is_accepted)


def _publish(tonight: Run, folder: Path) -> None:
    nights = folder / "nights"
    file.write(nights / f"{re.sub(r'[^0-9T]', '', tonight.setting.started)}.jsonl", tonight)
    paths = sorted(nights.glob("*.jsonl"))
    for path in paths[:-_NIGHTS_KEPT]:
        path.unlink()
    runs = [file.read(path) for path in paths[-_NIGHTS_KEPT:]]
    (folder / "matrix.html").write_text(page.render(runs), encoding="utf-8")


def _bisections(
    found: diff.Diff, old: Setting, new: Setting, arguments: argparse.Namespace
) -> Iterator[str]:
    """The quickest test of each group. Packages are tried in turn, the others held at tonight's."""
    broken = [
        change for change in found.worse if change.old and change.new and change.new.signature
    ]
    for group in diff.grouped(broken)[: arguments.bisect]:
        test = min(group, key=lambda change: change.new.duration if change.new else 0).test
        yield from (f"#### Bisection of {code(test)}", "")
        for package in REPOSITORIES:
            good, bad = old.versions.get(package), new.versions.get(package)
            if not good or not bad or good == bad:
                continue
            command = [sys.executable, "-m", "multirank", "bisect", f"--package={package}"]
            command += [f"--good={Version(good).public}", f"--bad={Version(bad).public}"]
            command += [*arguments.passed_on, "--", test]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            yield from (f"- {code(line, 400)}" for line in done.stdout.splitlines())
            if done.returncode == 0:
                break
        yield ""
