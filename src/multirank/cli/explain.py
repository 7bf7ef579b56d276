"""Name the known bug in a job's log, with its workaround and its fix.

The log may be of any size and as it was printed, with many ranks in it. Needs no torch.
Exit status: 0 if a known bug matches, 1 if none does or only possibly, 2 for bad input.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

from multirank.base.errors import BadInput
from multirank.bugs import entries
from multirank.bugs.logs import Log
from multirank.catalogue import listing, matching, versions
from multirank.catalogue.matching import Match

_NOTHING = (
    "No known bug matches this log. Bugs that raise nothing leave no trace in one:\n"
    "`multirank bugs --recipe` lists them, and `multirank check` looks for them."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print the answer as data")


def main(arguments: argparse.Namespace) -> int:
    found, in_log = _read(arguments.log)
    here = versions.here()
    sources = {"in the log": in_log, "installed": here}
    found = matching.ranked(found, sources)
    is_sure = any(match.sure for match in found)
    if arguments.json:
        matches = [
            listing.as_data(match.entry)
            | {"sure": match.sure, "line": match.line}
            | {"log_has_it": versions.have(in_log, match.entry)}
            | {"installed_has_it": versions.have(here, match.entry)}
            for match in found
        ]
        result = "match" if is_sure else "possibly" if found else "none"
        data = {"result": result, "matches": matches, "log": in_log, "installed": here}
        print(json.dumps(data, indent=2))
    else:
        print("\n\n".join(matching.as_text(match, sources) for match in found) or _NOTHING)
    return 0 if is_sure else 1


def _read(name: str) -> tuple[list[Match], dict[str, str]]:
    known, shown = list(entries.load().values()), "standard input" if name == "-" else name
    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream
        ):
            log = Log(stream)
            return matching.find(log.failures(), known), log.versions
    except OSError as error:
        raise BadInput(f"{shown} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"{shown} is no log: {error}") from None
