"""Run a selection of tests on many release sets, and check the markers' ranges against them.

Run it again after an interruption: sets that had finished are not repeated.
Exit status: 0 if no set has a failure, 1 if one has or could not be run, 2 for bad input.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from multirank.cli import arguments as shared
from multirank.errors import BadInput
from multirank.releases import evidence, sets
from multirank.releases.environments import Store
from multirank.releases.sweep import Sweep
from multirank.releases.trial import NoResults, progress
from multirank.releases.uv import UvFailed
from multirank.results import file, matrix, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sets", type=Path, metavar="FILE", help="default: the suite's own")
    parser.add_argument(
        "--set", action="append", dest="names", metavar="NAME", help="only this set; repeatable"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("sweep"),
        metavar="FOLDER",
        help="where each set's results go (default: %(default)s)",
    )
    parser.add_argument("--again", action="store_true", help="repeat sets that had finished")
    shared.add_environment_options(parser)
    parser.add_argument("passed_on", nargs="*", metavar="-- PYTEST_ARG")


def main(arguments: argparse.Namespace) -> int:
    known = sets.read(arguments.sets or sets.default_file())
    chosen = _chosen(known, arguments.names)
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--out: {arguments.out}: {error.strerror}") from None
    store = Store(arguments.disk)
    sweep = Sweep(arguments.out, store, arguments.passed_on, arguments.here, arguments.again)
    runs, sound = {}, True
    for number, release in enumerate(chosen, start=1):
        progress(f"[{number}/{len(chosen)}] {release.name}: {' '.join(release.install)}")
        try:
            run, resumed = sweep.run(release)
        except (UvFailed, NoResults) as error:
            if isinstance(error, NoResults) and release.only and error.selected_nothing:
                print(f"{release.name}: none of its tests is selected")
                continue
            what = "would not install" if isinstance(error, UvFailed) else "ran no test"
            print(f"{release.name}: {what}: {text.line(str(error), 600)}", flush=True)
            sound = False
            continue
        runs[release.name] = run
        counts = matrix.counts(run.records.values())
        state = "" if run.complete else " (incomplete)"
        print(f"{release.name}: {counts}{state}{' (from before)' if resumed else ''}", flush=True)
        for record in run.records.values():
            if record.has_failed:
                print(f"  {record.verdict} {text.line(record.id)}: {text.line(record.signature)}")
        sound &= run.complete and not any(record.has_failed for record in run.records.values())
    # A range must also agree with the sets that were not run this time.
    earlier = {r.name: file.read(path) for r in known if (path := sweep.results_of(r)).exists()}
    for disagreement in evidence.disagreements(earlier | runs):
        print(disagreement)
    return 0 if sound and runs else 1


def _chosen(known: list[sets.ReleaseSet], names: list[str] | None) -> list[sets.ReleaseSet]:
    by_name = {release.name: release for release in known}
    for name in names or ():
        if name not in by_name:
            raise BadInput(f"there is no set {name!r}; there are {', '.join(by_name)}")
    return [by_name[name] for name in dict.fromkeys(names)] if names else known
