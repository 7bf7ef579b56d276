"""Where a bug's name leads, from a page that is written anywhere."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from multirank import suite
from multirank.bugs import marker

_ON_GITHUB = ("GITHUB_WORKSPACE", "GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_SHA")


def to_bug(bug_id: str, folder: Path) -> str:
    """Its report; or, if it is unreported, its page as seen from `folder`; or nothing.

    What a workflow writes is read away from its checkout, so there the page is the repository's.
    """
    target = marker.link(bug_id)
    if target.startswith("https://"):
        return target
    if (page := page_of(bug_id)) is None:
        return ""
    checkout, server, repository, commit = (os.environ.get(n, "") for n in _ON_GITHUB)
    if checkout and commit and page.is_relative_to(checkout):
        return f"{server}/{repository}/blob/{commit}/{quote(page.relative_to(checkout).as_posix())}"
    return quote(os.path.relpath(page, folder))


def page_of(bug_id: str) -> Path | None:
    """Of an unreported bug. An id comes from a results file, so it must not lead elsewhere."""
    if not marker.UNREPORTED.fullmatch(bug_id):
        return None
    pages = (folder / marker.link(bug_id) for folder in (Path.cwd(), suite.root()))
    return next(filter(os.path.isfile, pages), None)
