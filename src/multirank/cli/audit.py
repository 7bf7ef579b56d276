"""Check that a GPU run used its GPUs, and skipped nothing without cause.

A skip is explained if the stored results of the same release have it too, for want of a feature,
or if the GPU has no float8. Too few GPUs explain nothing, as ranks can share them.
Exit status: 0 if all is explained, 1 if not, 2 for bad input.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from multirank.results import audit, file
from multirank.results.text import line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="FILE")
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="on this runner")
    parser.add_argument(
        "--sweep", type=Path, nargs="*", default=[], metavar="FILE", help="a sweep's results"
    )


def main(arguments: argparse.Namespace) -> int:
    earlier = [file.read(path) for path in arguments.sweep]
    problems = list(audit.problems(file.read(arguments.results), arguments.gpus, earlier))
    for problem in problems:
        print(f"unexplained: {line(problem)}")
    print(f"{len(problems)} unexplained")
    return int(bool(problems))
