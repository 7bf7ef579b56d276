"""Run a report's test on many releases, and write down which have the bug.

A test is refused if it never showed its bug, has no control that passes beside the bug, or fails
some other way. A proven test's results join those in releases/, judged by the new ranges,
and the catalogue is updated.
Exit status: 0 if all are proven, 1 if one is refused, 2 for bad input.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from multirank import suite
from multirank.base import machine
from multirank.base.errors import BadInput
from multirank.bugs import entries
from multirank.catalogue import updating
from multirank.cli import arguments as shared
from multirank.releases import proof, rewriting, sets, sweep
from multirank.releases.environments import Store
from multirank.results.record import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a test file")
    shared.add_sweep_options(parser)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: beside the sets")
    parser.add_argument("passed_on", nargs="*", metavar="-- PYTEST_ARG")


def main(arguments: argparse.Namespace) -> int:
    root = Path.cwd() if arguments.here else suite.clone()
    names = [_name(path, root) for path in arguments.files]
    chosen = shared.chosen_sets(arguments, sets.read(shared.sets_file(arguments)))
    out = shared.output_folder(arguments.out or shared.sets_file(arguments).parent)
    # Runs of a test that is refused are no evidence, so they wait in the cache.
    drafts = shared.output_folder(machine.cache() / "proofs", "MULTIRANK_CACHE")
    selection, store = [*names, *arguments.passed_on], Store(arguments.disk)
    runner = sweep.Sweep(
        drafts, store, selection, arguments.here, arguments.again, keep_others=False
    )
    runs, all_ran = runner.run_all(chosen)
    if not all_ran:
        print("refused: a range can't be proven while a set has not run")
        return 1
    proven = [_settle(root, name, proof.of_file(runs, name), out) for name in names]
    if any(proven) and not arguments.here:
        _update_catalogue()
    return 0 if all(proven) else 1


def _update_catalogue() -> None:
    try:
        for path in updating.update():
            print(f"Wrote {path}")
    except BadInput as error:  # the proof stands, as it needs no torch here
        print(f"The catalogue is not updated, so run {entries.UPDATE} beside torch: {error}")


def _name(path: Path, root: Path) -> str:
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    if not path.resolve().is_relative_to(root.resolve()):
        raise BadInput(f"{path} is not in {root}; for another project's tests, use --here")
    return path.resolve().relative_to(root.resolve()).as_posix()


def _settle(root: Path, name: str, runs: Mapping[str, Run], out: Path) -> bool:
    found, corrected = proof.weigh(runs), {}
    try:
        corrected = rewriting.files_with_ranges(
            root / name, root / suite.REGISTRY, found.corrections
        )
    except ValueError as error:
        found.refusals.append(str(error))
    print(f"{'refused' if found.refusals else 'proven'}: {name}")
    for (bug_id, when), releases in found.shown_on.items():
        agreeing = proof.corrected((bug_id, when), found.corrections)
        print(f"  {bug_id} ({agreeing}) showed on {', '.join(releases)}")
    for refusal in found.refusals:
        print(f"  {refusal}")
    if found.refusals:
        return False
    for path, source in corrected.items():
        path.write_bytes(source)
    for release, run in runs.items():
        records = {k: proof.judged_again(r, run, found.corrections) for k, r in run.records.items()}
        if records:
            judged = dataclasses.replace(run, records=records)
            sweep.keep(out / f"{release}.jsonl", judged, lambda test: not proof.is_in(test, name))
    return True
