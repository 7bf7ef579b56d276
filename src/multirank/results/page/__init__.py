"""The matrix as one self-contained page. Its scripts build the table from embedded data."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from string import Template

from multirank.results.page import data
from multirank.results.record import Run

_HERE = Path(__file__).parent
_SCRIPTS = (
    *("common", "view", "recipe", "matching", "search"),
    *("rows", "table", "details", "keys", "main"),
)


def render(runs: Sequence[Run]) -> str:
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # ASCII without "<" cannot end the element that holds it, whatever a test printed.
    embedded = json.dumps(data.of(runs), separators=(",", ":")).replace("<", "\\u003c")
    return Template(_read("page.html")).substitute(
        style=_read("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=embedded,
    )


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")
