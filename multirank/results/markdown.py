"""Results as Markdown: a run's summary, a diff, and the matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from multirank.bugs import marker
from multirank.results import diff as diffs
from multirank.results import matrix
from multirank.results.record import Run
from multirank.results.text import code

_MOST_GROUPS, _MOST_TESTS = 25, 5  # GitHub takes 65,536 characters in an issue
_RUNS_ACROSS = 8  # as many as fit across a page


def summary(run: Run) -> str:
    records = list(run.records.values())
    lines = [
        f"### multirank: {matrix.counts(records)}{'' if run.complete else ' (incomplete)'}",
        "",
        code(matrix.describe(run)),
        "",
    ]
    if bugs := matrix.bug_rows([run]):
        lines += _table(["bug", "verdict"], [[_bug(r.name), r.cells[0].verdict] for r in bugs])
    failed = [diffs.Change(r.id, None, r) for r in records if r.has_failed]
    return "\n".join([*lines, *_groups("Failures", failed)])


def diff(found: diffs.Diff) -> str:
    lines = [f"### multirank: {'something is worse' if found.is_worse else 'nothing is worse'}", ""]
    lines += [f"- {code(line)}" for line in found.versions]
    lines += [f"- {code(note, 600)}" for note in found.notes]
    lines += [f"- **{problem}**" for problem in found.problems]
    if found.still_failing:
        lines.append(f"- {found.still_failing} fail as they did before")
    lines.append("")
    for title in ("worse", "better", "other"):
        lines += _groups(title.capitalize(), getattr(found, title))
    return "\n".join(lines)


def the_matrix(runs: Sequence[Run]) -> str:
    heads = [code(matrix.title(run)) for run in runs]
    lines = []
    for title, rows in (("bug", matrix.bug_rows(runs)), ("feature", matrix.feature_rows(runs))):
        name = _bug if title == "bug" else code
        for start in range(0, len(runs) if rows else 0, _RUNS_ACROSS):
            part = slice(start, start + _RUNS_ACROSS)
            body = [[name(row.name), *map(_cell, row.cells[part])] for row in rows]
            lines += _table([title, *heads[part]], body)
    return "\n".join(lines)


def _cell(cell: matrix.Summary) -> str:
    if cell.verdict == matrix.NOT_RUN:
        return "not run"
    text = cell.counts if cell.show_counts else cell.verdict
    return f"{text} ({', '.join(map(code, cell.devices))})" if cell.devices else text


def _bug(bug_id: str) -> str:
    link = marker.link(bug_id)
    return f"[{code(bug_id)}]({link})" if link.startswith("https://") else code(bug_id)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), ""]


def _groups(title: str, changes: list[diffs.Change]) -> Iterator[str]:
    if not changes:
        return
    yield from (f"#### {title}: {len(changes)}", "")
    groups = diffs.grouped(changes)
    for group in groups[:_MOST_GROUPS]:
        first = group[0]
        verdicts = first.verdicts.removeprefix(f"{diffs.MISSING} -> ")
        yield f"- **{verdicts}** ({len(group)}) {code(first.cause, 600)}"
        yield from (f"  - {code(diffs.about(bug))}" for bug in first.bugs)
        yield from (f"  - {code(change.test, 200)}" for change in group[:_MOST_TESTS])
        if len(group) > _MOST_TESTS:
            yield f"  - and {len(group) - _MOST_TESTS} more"
        if first.new and first.new.signature and first.new.rerun:
            yield f"  - rerun: {code(first.new.rerun, 400)}"
    if len(groups) > _MOST_GROUPS:
        yield f"- and {len(groups) - _MOST_GROUPS} more groups"
    yield ""
