"""List the known bugs of the installed versions, with no rank started.

Exit status: 0, whether or not there are any; 2 for bad input.
"""

from __future__ import annotations

import argparse

from multirank import installed
from multirank.corpus import listing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-k", default="", metavar="WORDS", help="as for pytest: 'fsdp2 and float8'")
    parser.add_argument("--all", action="store_true", help="the bugs of every release")
    parser.add_argument("--markdown", action="store_true", help="as the docs' catalogue")
    parser.add_argument("--update", action="store_true", help="store what the markers now say")


def main(arguments: argparse.Namespace) -> int:
    if arguments.update:
        listing.update()
        return 0
    known = listing.read([f"-k={arguments.k}"] if arguments.k else [])
    shown = [entry for entry in known if arguments.all or entry.ways_on(installed.version)]
    if arguments.markdown:
        print(listing.as_markdown(shown))
        return 0
    for entry in shown:
        print(listing.as_text(entry), end="\n\n")
    here = sum(bool(entry.ways_on(installed.version)) for entry in known)
    print(f"{here} of {len(known)} bugs are known on {installed.in_words()}")
    return 0
