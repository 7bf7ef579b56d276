"""Puts a corrected range into a test's source, and leaves all else as it is."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from pathlib import Path

from multirank.bugs import ranges
from multirank.releases.proof import Marker


def files_with_ranges(
    test: Path, shared: Path, corrections: Mapping[Marker, list[str]]
) -> dict[Path, bytes]:
    """The files that change. A bug that the test does not declare is looked for in `shared`."""
    by_file: dict[Path, dict[Marker, list[str]]] = {}
    for marker, proposal in corrections.items():
        declared = json.dumps(marker[0]).encode()
        is_shared = shared.is_file() and declared not in test.read_bytes()
        by_file.setdefault(shared if is_shared else test, {})[marker] = proposal
    return {path: with_ranges(path.read_bytes(), own) for path, own in by_file.items()}


def with_ranges(source: bytes, corrections: Mapping[Marker, list[str]]) -> bytes:
    """Raises ValueError where it cannot tell which `when=` a marker came from."""
    lines = source.splitlines(keepends=True)
    tree = ast.parse(source)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    named = {ast.unparse(n.targets[0]): n.value for n in tree.body if isinstance(n, ast.Assign)}
    edits: dict[tuple[int, int], list[str]] = {}
    for (bug_id, when), proposal in corrections.items():
        written = [(_id(call, named), node) for call in calls if (node := _when(call, when))]
        # `bug = partial(known_bug, id)` leaves calls that name no bug.
        nodes = [n for of, n in written if of == bug_id] or [n for of, n in written if of is None]
        if not nodes or any(_span(node, lines) in edits for node in nodes):
            raise ValueError(f"found no `when=` of {bug_id} alone; write when={proposal!r} there")
        edits |= {_span(node, lines): proposal for node in nodes}
    for (start, end), proposal in sorted(edits.items(), reverse=True):
        literal = json.dumps(proposal[0] if len(proposal) == 1 else proposal)
        source = source[:start] + literal.encode() + source[end:]
    return source


def _when(call: ast.Call, wanted: str) -> ast.expr | None:
    for keyword in call.keywords:
        if keyword.arg == "when":
            parts = getattr(keyword.value, "elts", [keyword.value])
            texts = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
            if ranges.describe(map(ranges.parse, texts)) == wanted:
                return keyword.value
    return None


def _id(node: ast.expr | None, named: Mapping[str, ast.expr]) -> object:
    """Of the bug that a call declares, or that it is a variant of, as in `BUG.but(...)`."""
    if isinstance(node, ast.Name):
        return _id(named.get(node.id), {k: v for k, v in named.items() if k != node.id})
    if not isinstance(node, ast.Call):
        return None
    given = next((a.value for a in node.args if isinstance(a, ast.Constant)), None)
    return given or _id(getattr(node.func, "value", None), named)


def _span(node: ast.expr, lines: list[bytes]) -> tuple[int, int]:
    def offset(line: int | None, column: int | None) -> int:
        assert line is not None and column is not None
        return sum(map(len, lines[: line - 1])) + column

    return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)
