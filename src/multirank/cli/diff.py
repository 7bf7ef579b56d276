"""Say what changed between two results files.

A test that used to run and is now skipped or missing is worse, and so is a run that is incomplete
or ran nothing. A cell that --multirank-explore drew for one run alone is never worse: if it fails,
it is listed as found.
Exit status: 0 for nothing worse, 1 for something worse, 2 for bad input.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from multirank.results import diff, file, markdown
from multirank.results.text import line, signature

_MOST_TESTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument("--markdown", action="store_true", help="for an issue or a step's summary")


def main(arguments: argparse.Namespace) -> int:
    found = diff.compare(file.read(arguments.old), file.read(arguments.new))
    print(markdown.diff(found) if arguments.markdown else "\n".join(_lines(found)))
    return int(found.is_worse)


def _lines(found: diff.Diff) -> Iterator[str]:
    yield from map(line, found.versions)
    yield from map(signature, found.notes)
    yield from (f"worse: {problem}" for problem in found.problems)
    for direction in diff.DIRECTIONS:
        for group in diff.grouped(getattr(found, direction)):
            first = group[0]
            yield f"{direction}: {first.verdicts} ({len(group)}) {signature(first.cause)}".rstrip()
            yield from (f"  {line(diff.about(bug))}" for bug in first.bugs)
            yield from (f"  - {line(change.test)}" for change in group[:_MOST_TESTS])
            if len(group) > _MOST_TESTS:
                yield f"  and {len(group) - _MOST_TESTS} more"
            if first.new and first.new.signature and first.new.rerun:
                yield f"  rerun: {line(first.new.rerun, 1000)}"
    if found.still_failing:
        yield f"{found.still_failing} fail as they did before"
    yield "Something is worse." if found.is_worse else "Nothing is worse."
