"""Options that more than one subcommand has."""

from __future__ import annotations

import argparse
from pathlib import Path

from multirank.base.errors import BadInput
from multirank.releases import sets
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


def add_sweep_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sets", type=Path, metavar="FILE", help="default: the suite's own")
    parser.add_argument(
        "--set", action="append", dest="names", metavar="NAME", help="only this set; repeatable"
    )
    parser.add_argument("--again", action="store_true", help="repeat sets that had finished")
    add_environment_options(parser)


def sets_file(arguments: argparse.Namespace) -> Path:
    return Path(arguments.sets or sets.default_file())


def chosen_sets(
    arguments: argparse.Namespace, every: list[sets.ReleaseSet]
) -> list[sets.ReleaseSet]:
    by_name = {release.name: release for release in every}
    for name in arguments.names or ():
        if name not in by_name:
            raise BadInput(f"there is no set {name!r}; there are {', '.join(by_name)}")
    return [by_name[name] for name in dict.fromkeys(arguments.names or by_name)]


def output_folder(path: Path, set_by: str = "--out") -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{set_by}: {path}: {error.strerror}") from None
    return path


def _gigabytes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) * GB < LARGEST:
        raise argparse.ArgumentTypeError(
            f"give {LARGEST // GB} or more: one environment needs that"
        )
    return float(text)
