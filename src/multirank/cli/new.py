"""Start a test for a public report. It fails until it is filled in.

Exit status: 0 if it was written, 2 for bad input.
"""

from __future__ import annotations

import argparse
import os
import shlex

from multirank import suite
from multirank.catalogue import skeleton


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="OWNER/REPO#N", help="or its link")
    parser.add_argument(
        "what", nargs="?", default="report", help="a few words_like_these for the file's name"
    )


def main(arguments: argparse.Namespace) -> int:
    bug_id = skeleton.parse_id(arguments.report)
    path = skeleton.write(bug_id, arguments.what, suite.clone() / suite.REPORTS)
    shown = shlex.quote(os.path.relpath(path))
    print(f"Wrote {shown}. Fill in each TODO, and then:\n  multirank prove {shown}")
    return 0
