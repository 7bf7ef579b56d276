"""Which commit a result comes from, and how old the results of a run are."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable
from pathlib import Path

from multirank import suite
from multirank.results.record import Record

EDITED = "+edited"
"""Follows a commit if Python files that git tracks had been changed since."""
_STAMP = suite.PACKAGE / "commit.txt"
"""Filled in by `git archive`, and as a wheel is built."""


def commit_of(root: Path) -> tuple[str, str]:
    """The commit of the project whose tests are in `root`, and its day; empty if unknown."""
    if root == suite.root() and not (root / ".git").exists():  # a repository around it is not it
        commit, _, day = _STAMP.read_text().strip().partition(" ")
        return ("", "") if commit.startswith("$") else (commit, day)
    commit, _, day = _git(root, "log", "-1", "--no-show-signature", "--format=%H %cs").partition(
        " "
    )
    edited = commit and _git(root, "status", "--porcelain", "--untracked-files=no", "--", "*.py")
    return commit + EDITED * bool(edited), day


def _git(root: Path, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *words]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.strip()


def days(records: Iterable[Record]) -> str:
    """When they ran. A file from before records had dates does not say."""
    dates = {record.date[:10] for record in records}
    known = _span(dates - {""})
    return " and ".join(filter(None, [known, "unrecorded days" * ("" in dates)]))


def commits(records: Iterable[Record]) -> str:
    found = {(record.commit, record.commit_date) for record in records}
    known = {pair for pair in found if pair[0]}
    if len(known) == 1:
        ((commit, day),) = known
        said = f"commit {short(commit)} of {day}"
    else:
        said = f"{len(known)} commits of {_span({day for _, day in known})}" * bool(known)
    return " and ".join(filter(None, [said, "unrecorded commits" * (found != known)]))


def age(records: Iterable[Record]) -> str:
    records = list(records)
    return f"tests run on {days(records)}, from {commits(records)}" if records else "no test"


def short(commit: str) -> str:
    return commit.removesuffix(EDITED)[:7] + EDITED * commit.endswith(EDITED)


def _span(dates: set[str]) -> str:
    return " to ".join(dict.fromkeys([min(dates), max(dates)])) if dates else ""
