"""Results as Markdown: a run's summary, a diff, and the matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from multirank.bugs.verdicts import FAILING
from multirank.results import diff as diffs
from multirank.results import headings, links, matrix, origin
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
    if bugs := matrix.bug_rows([run], unmarked_too=False):
        worst_first = (*FAILING, *matrix.PRESENT, *matrix.STATES)
        bugs.sort(key=lambda row: worst_first.index(row.cells[0][0]))
        rows = [[_bug(r.id, Path()), r.cells[0][0], _breaks(r), _workaround(r)] for r in bugs]
        lines += _table(["bug", "verdict", "what breaks", "workaround"], rows)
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
    for title in diffs.DIRECTIONS:
        lines += _groups(title.capitalize(), getattr(found, title))
    return "\n".join(lines)


def the_matrix(runs: Sequence[Run], folder: Path = Path()) -> str:
    """Newest release first. Links to pages lead from `folder`."""
    runs = headings.in_order(runs)[::-1]
    heads = [code(", ".join(lines)) for lines in headings.of(runs)]
    bugs = matrix.bug_rows(runs)
    lines = _table(["run", "tests run", "failing", "bugs", "age"], _summaries(runs, heads, bugs))
    by_bug = [[_in_words(row, folder), *(_on(*cell) for cell in row.cells)] for row in bugs]
    by_feature = [
        [code(name), *(_counted(tests, run) for run in runs)]
        for name, tests in matrix.combinations(runs).items()
    ]
    for title, rows in (("bug", by_bug), ("feature", by_feature)):
        for start in range(0, len(runs) if rows else 0, _RUNS_ACROSS):
            part = slice(start, start + _RUNS_ACROSS)
            lines += _table([title, *heads[part]], [[name, *rest[part]] for name, *rest in rows])
    return "\n".join(lines)


def _summaries(
    runs: Sequence[Run], heads: Sequence[str], bugs: Sequence[matrix.BugRow]
) -> list[list[str]]:
    partial, rows = matrix.are_partial(runs), []
    for column, (run, head) in enumerate(zip(runs, heads, strict=True)):
        ran = sum(record.verdict != "skipped" for record in run.records.values())
        tests = str(ran) + " (partial)" * partial[column]
        failing = sum(record.has_failed for record in run.records.values())
        states = Counter(row.cells[column][0] for row in bugs)
        present = "; ".join(f"{states[state]} {state}" for state in matrix.PRESENT if states[state])
        tests += "" if run.complete else ", incomplete"
        age = code(origin.age(run.records.values()))
        rows.append([head, tests, str(failing), present or "none", age])
    return rows


def _counted(tests: Sequence[str], run: Run) -> str:
    records = [run.records[name] for name in tests if name in run.records]
    if not records:
        return matrix.NOT_RUN
    absent = f", {len(tests) - len(records)} not run" if len(records) < len(tests) else ""
    return _on(matrix.counts(records) + absent, matrix.devices(records))


def _on(text: str, devices: Sequence[str]) -> str:
    return f"{text} ({', '.join(map(code, devices))})" if devices else text


def _in_words(row: matrix.BugRow, folder: Path) -> str:
    workaround = f"Workaround: {_workaround(row)}" if row.entry else ""
    return "<br>".join(filter(None, [_bug(row.id, folder), _breaks(row), workaround]))


def _breaks(row: matrix.BugRow) -> str:
    """The catalogue's words are Markdown already. A bug that it lacks is known by its error."""
    return row.entry.breaks.replace("|", r"\|") if row.entry else code(row.error, 160)


def _workaround(row: matrix.BugRow) -> str:
    return (row.entry.workaround or "none known").replace("|", r"\|") if row.entry else ""


def _bug(bug_id: str, folder: Path) -> str:
    link = links.to_bug(bug_id, folder)
    return f"[{code(bug_id)}]({link})" if link else code(bug_id)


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
