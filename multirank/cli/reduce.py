"""Find the fewest features that a failing combination of the grid needs.

Exit status: 0 if it was reduced, 1 if the cell does not fail here, 2 for bad input.
"""

from __future__ import annotations

import argparse
import subprocess
import sys

import pytest

from multirank import suite_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL", help="the cell's name, or its test's whole id")
    parser.add_argument("passed_on", nargs="*", metavar="-- PYTEST_ARG")


def main(arguments: argparse.Namespace) -> int:
    name = arguments.cell.rpartition("[")[2].removesuffix("]")
    words = [
        "tests/combinations/reduce.py",
        f"--multirank-reduce={name}",
        "-qq",
        "--show-capture=no",
        "--tb=line",
    ]
    status = subprocess.call(suite_run.command(sys.executable, [*words, *arguments.passed_on]))
    return status if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else 2
