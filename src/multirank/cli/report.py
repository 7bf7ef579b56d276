"""Make a page that shows results files side by side.

The page is self-contained HTML; an output whose name ends in .md gets Markdown instead, and one
that ends in .json gets each test's duration, as pytest-split reads them. The output is replaced
whole or not at all, and never if it is a results file.
Exit status: 0, or 2 for bad input or an output that cannot be written.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import gc
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from multirank.base.errors import BadInput
from multirank.results import condensed, file, headings, markdown, page
from multirank.results.record import Run

_SUFFIXES = (".html", ".md", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("matrix.html"), help="default: %(default)s"
    )


def main(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    suffix = output.suffix.lower()
    if suffix not in _SUFFIXES:
        raise BadInput(f"-o {output}: the name must end in one of {', '.join(_SUFFIXES)}")
    gc.disable()  # it would walk the records again and again, and they hold no cycle
    try:
        _refuse_results(output, arguments.files)
        if suffix == ".json":
            text = _durations(headings.in_order(map(file.read, arguments.files)))
        elif suffix == ".md":
            text = markdown.the_matrix(condensed.read(arguments.files), output.parent)
        else:
            text = page.render(condensed.read(arguments.files))
        _replace(Path(os.path.realpath(output)), text)
    except OSError as error:
        raise BadInput(f"-o {output}: {error.strerror}; nothing was replaced") from None
    finally:
        gc.enable()
    print(f"{output}: {len(arguments.files)} runs")
    return 0


def _refuse_results(output: Path, inputs: Sequence[Path]) -> None:
    """`-o *.json` names a results file that is not among the inputs, so content counts too."""
    if not output.is_file():
        return
    if any(path.exists() and path.samefile(output) for path in inputs):
        raise BadInput(f"-o {output}: it is one of the files to read: choose another name")
    with output.open("rb") as old:
        is_results = file.FORMAT.encode() in old.read(100)  # even one that was cut short
    with contextlib.suppress(file.BadResults):
        is_results = is_results or bool(file.read(output))
    if is_results:
        raise BadInput(f"-o {output}: it is a results file: choose another name")


def _replace(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device is written to, and stays
        path.write_text(text, encoding="utf-8")
        return
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    with contextlib.suppress(FileExistsError):  # a file in a folder's place: the write says so
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".multirank-{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _durations(runs: Sequence[Run]) -> str:
    ran = (r for run in runs for r in run.records.values() if r.verdict != "skipped")
    return json.dumps({record.id: record.duration for record in ran}, indent=0)
