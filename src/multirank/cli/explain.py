"""Name the known bug in a job's log, with its workaround and its fix; or say what to try next.

The log may be of any size and as it was printed, with many ranks in it. Needs no torch.
Exit status: 0 if a known bug matches, 1 if none does or only possibly, 2 for bad input.
"""

from __future__ import annotations

import argparse
import codecs
import gzip
import io
import json
import sys
import zlib
from typing import Any

from multirank.base.errors import BadInput
from multirank.bugs import entries
from multirank.bugs.logs import Log
from multirank.catalogue import versions
from multirank.catalogue.diagnosis import Diagnosis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print the answer as data")


def main(arguments: argparse.Namespace) -> int:
    found = Diagnosis(_read(arguments.log), list(entries.load().values()), versions.here())
    if isinstance(sys.stdout, io.TextIOWrapper):  # the answer quotes the log, in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(found.as_data(), indent=2) if arguments.json else found.as_text())
    return 0 if found.is_sure else 1


def _read(name: str) -> Log:
    shown = "standard input" if name == "-" else name
    try:
        if name == "-":
            return Log(_as_text(io.BufferedReader(sys.stdin.buffer)))
        with (gzip.open if name.endswith(".gz") else open)(name, "rb") as stream:
            return Log(_as_text(stream))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{shown} cannot be read: {cause}") from None
    except ValueError as error:
        raise BadInput(f"{shown} is no log: {error}") from None


def _as_text(stream: Any) -> io.TextIOWrapper:
    """PowerShell's `>` writes UTF-16."""
    is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8", errors="replace")
