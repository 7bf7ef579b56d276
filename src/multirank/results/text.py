"""Keeps text from tests and ranks as text: in a terminal, a workflow's log, and Markdown."""

from __future__ import annotations

import re

CUT = " [...]"
"""Stands in a signature where text was left out."""

_ANSI = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    return _CONTROL.sub("\ufffd", _ANSI.sub("", text).replace("\r\n", "\n"))


def line(text: str, limit: int = 300) -> str:
    """One line that no CI runner takes for a command, wherever in the log it stands."""
    joined = " ".join(plain(text).split()).replace("##[", "## [")
    joined = f"\\{joined}" if joined.startswith("::") else joined
    return joined if len(joined) <= limit else f"{joined[: limit - 3]}..."


def signature(text: str) -> str:
    """As `line`, with room for the cause at its end."""
    return line(text, 600)


def code(text: str, limit: int = 300) -> str:
    """A Markdown code span that is safe in a table's cell: no markup, links or mentions."""
    inner = line(text, limit).replace("|", "\u00a6")
    fence = "`" * (1 + max(map(len, re.findall("`+", inner)), default=0))
    return f"{fence} {inner} {fence}" if "`" in inner else f"`{inner}`" if inner else ""
