"""Options that more than one subcommand has."""

from __future__ import annotations

import argparse

from multirank.releases.environments import GB, LARGEST


def add_environment_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--disk",
        type=_gigabytes,
        default=30,
        metavar="GB",
        help="what environments may take; the least recently used go (default: %(default)s)",
    )
    parser.add_argument(
        "--here", action="store_true", help="run the current folder's tests, not the suite"
    )


def _gigabytes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) * GB < LARGEST:
        raise argparse.ArgumentTypeError(
            f"give {LARGEST // GB} or more: one environment needs that"
        )
    return float(text)
