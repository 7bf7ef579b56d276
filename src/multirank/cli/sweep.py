"""Run tests on many releases, and check the known bugs' versions against them.

Run it again after an interruption: what had finished is kept, and it goes on from there.
Exit status: 0 if no set has a failure, 1 if one has or could not be run, 2 for bad input.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from multirank.cli import arguments as shared
from multirank.releases import evidence, sets
from multirank.releases.environments import Store
from multirank.releases.sweep import Sweep
from multirank.results import file, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("sweep"),
        metavar="FOLDER",
        help="where each set's results go (default: %(default)s)",
    )
    shared.add_sweep_options(parser)
    parser.add_argument(
        "--thin",
        action="store_true",
        help="on a set that is `between` others, run the reports and the tests where those differ",
    )
    parser.add_argument("passed_on", nargs="*", metavar="-- PYTEST_ARG")


def main(arguments: argparse.Namespace) -> int:
    every = sets.read(shared.sets_file(arguments))
    chosen, out = shared.chosen_sets(arguments, every), shared.output_folder(arguments.out)
    store, selection = Store(arguments.disk), arguments.passed_on
    sweep = Sweep(out, store, selection, arguments.here, arguments.again, thin=arguments.thin)
    runs, all_ran = sweep.run_all(chosen)
    failed = [(name, r) for name, run in runs.items() for r in run.records.values() if r.has_failed]
    for name, record in failed:
        print(
            f"{name}: {record.verdict} {text.line(record.id)}: {text.signature(record.signature)}"
        )
    # A range must also agree with the sets that were not run this time.
    others = [r for r in every if r.name not in runs]
    earlier = {r.name: file.read(path) for r in others if (path := sweep.results_of(r)).exists()}
    for disagreement in evidence.disagreements(earlier | runs):
        print(disagreement)
    complete = all_ran and runs and all(run.complete for run in runs.values())
    return 0 if complete and not failed else 1
