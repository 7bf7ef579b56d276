"""Run the installed suite, from any folder.

Arguments go to pytest. Tests are named as in the repository: tests/issues/FILE::TEST.
The exit status is pytest's.
"""

from __future__ import annotations

import argparse
import os
import sys

from multirank import suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pytest_args", nargs="*", metavar="PYTEST_ARG")


def main(arguments: argparse.Namespace) -> int:
    command = suite.command(sys.executable, arguments.pytest_args)
    os.execv(command[0], command)
