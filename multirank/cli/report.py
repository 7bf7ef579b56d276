"""Make the matrix of bugs and combinations by release, from results files.

The page is self-contained HTML; an output whose name ends in .md gets Markdown instead.
Exit status: 0, or 2 for bad input.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from multirank.errors import BadInput
from multirank.results import file, markdown, matrix, page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("matrix.html"), help="default: %(default)s"
    )


def main(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    if output.suffix.lower() not in (".html", ".htm", ".md"):
        raise BadInput(f"-o {output}: the name must end in .html or .md")
    runs = matrix.in_order(map(file.read, arguments.files))
    text = markdown.the_matrix(runs) if output.suffix.lower() == ".md" else page.render(runs)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"-o {output}: {error.strerror}") from None
    print(f"{output}: {len(runs)} runs")
    return 0
