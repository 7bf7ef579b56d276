"""Make the matrix of bugs and combinations by release, from results files.

The page is self-contained HTML; an output whose name ends in .md gets Markdown instead, and one
that ends in .json gets each test's duration, as pytest-split reads them.
Exit status: 0, or 2 for bad input.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from multirank.errors import BadInput
from multirank.results import file, markdown, matrix, page
from multirank.results.record import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("matrix.html"), help="default: %(default)s"
    )


def main(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    render = {".html": page.render, ".md": markdown.the_matrix, ".json": _durations}
    if output.suffix.lower() not in render:
        raise BadInput(f"-o {output}: the name must end in one of {', '.join(render)}")
    runs = matrix.in_order(map(file.read, arguments.files))
    text = render[output.suffix.lower()](runs)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"-o {output}: {error.strerror}") from None
    print(f"{output}: {len(runs)} runs")
    return 0


def _durations(runs: Sequence[Run]) -> str:
    ran = (r for run in runs for r in run.records.values() if r.verdict != "skipped")
    return json.dumps({record.id: record.duration for record in ran}, indent=0)
