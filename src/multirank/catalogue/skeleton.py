"""Writes the first draft of a report's test."""

from __future__ import annotations

import re
import string
from pathlib import Path

from multirank import recipe, suite
from multirank.base.errors import BadInput
from multirank.bugs import marker

_LINK = re.compile(r"https://github\.com/([^/]+/[^/]+)/(?:issues|pull)/(\d+)(?:[/?#].*)?")


def parse_id(text: str) -> str:
    """Takes a link too, as that is what one has at hand."""
    bug_id = _LINK.sub(r"\1#\2", text.strip())
    if not marker.REPORTED.fullmatch(bug_id):
        raise BadInput(f"{text!r} is neither 'owner/repo#N' nor the link to a report on GitHub")
    return bug_id


def files_of(bug_id: str, folder: Path) -> list[Path]:
    return sorted(folder.glob(f"test_{word_of(bug_id)}_*.py"))


def write(bug_id: str, what: str, folder: Path) -> Path:
    if earlier := files_of(bug_id, folder):
        raise BadInput(f"{bug_id} has a test already: {earlier[0]}")
    if not re.fullmatch(r"[a-z0-9_]{1,80}", what):
        raise BadInput(f"{what!r} becomes part of a file's name: use a few words_like_these")
    path = folder / f"test_{word_of(bug_id)}_{what}.py"
    for word in recipe.MARKERS:
        if word in what:
            raise BadInput(f"-k {word} would select all of {path.name}: name it without {word!r}")
    template = string.Template((suite.root() / suite.SKELETON).read_text())
    path.write_text(template.substitute(id=bug_id, link=marker.link(bug_id)))
    return path


def word_of(bug_id: str) -> str:
    return re.sub(r"[^a-z0-9]", "", bug_id.partition("/")[2].lower())
