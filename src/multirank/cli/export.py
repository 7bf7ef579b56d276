"""Write one test as a script for plain torchrun.

Exit status: 0 if it was written, 2 for bad input.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from multirank import suite
from multirank.base.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "test", metavar="TEST", help="a test's id, a cell's name, or a -k expression for one test"
    )
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        default=Path("repro"),
        metavar="FOLDER",
        help="must be new or empty (default: %(default)s)",
    )
    parser.add_argument("passed_on", nargs="*", metavar="-- PYTEST_ARG")


def main(arguments: argparse.Namespace) -> int:
    out, test = arguments.out, arguments.test
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} is in use; name another folder with -o")
    selection = test if test.partition("::")[0].endswith(".py") else f"-k={test}"
    options = [f"--multirank-export={out.absolute()}", selection, *arguments.passed_on]
    suite.quietly("multirank.export.plugin", options)
    print(f"Wrote {out}. Its README.md has the command that runs it.")
    return 0
