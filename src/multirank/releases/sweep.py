"""Runs a selection on many release sets, and keeps each set's results."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from multirank.releases import neighbours, sources, trial
from multirank.releases.environments import Environment, Store
from multirank.releases.sets import ReleaseSet
from multirank.releases.trial import NoResults
from multirank.releases.uv import UvFailed
from multirank.results import file, matrix, text
from multirank.results.record import Record, Run


@dataclass
class Sweep:
    out: Path
    store: Store
    pytest_args: Sequence[str]
    here: bool = False
    again: bool = False
    keep_others: bool = True
    """Whether a selection leaves the earlier results of other tests in place."""
    thin: bool = False
    """Whether a set that is `between` others leaves out the tests on which they agree."""

    def __post_init__(self) -> None:
        self._sources = sources.digest(self.pytest_args, self.here)

    def results_of(self, release: ReleaseSet) -> Path:
        return self.out / f"{release.name}.jsonl"

    def run_all(self, releases: Sequence[ReleaseSet]) -> tuple[dict[str, Run], bool]:
        """Each set's results, and whether every set could be run. Prints a line for each."""
        runs, all_ran = {}, True
        if self.thin:
            releases = neighbours.in_order(releases, self.out)
        for number, release in enumerate(releases, start=1):
            trial.progress(
                f"[{number}/{len(releases)}] {release.name}: {' '.join(release.install)}"
            )
            try:
                run, resumed = self._run(release)
            except (UvFailed, NoResults) as error:
                if isinstance(error, NoResults) and release.only and error.selected_nothing:
                    print(f"{release.name}: none of its tests is selected")
                    continue
                what = "would not install" if isinstance(error, UvFailed) else "ran no test"
                print(f"{release.name}: {what}: {text.line(str(error), 600)}", flush=True)
                all_ran = False
                continue
            runs[release.name] = run
            state = ("" if run.complete else " (incomplete)") + (
                " (from before)" if resumed else ""
            )
            print(f"{release.name}: {matrix.counts(run.records.values())}{state}", flush=True)
        return runs, all_ran

    def _run(self, release: ReleaseSet) -> tuple[Run, bool]:
        """The set's results, and whether they were there already. Raises UvFailed or NoResults."""
        path = self.results_of(release)
        settled = neighbours.settled(release, self.out) if self.thin else []
        grid = [] if self.here else ["--multirank-grid=pairs"]
        arguments = [*grid, *self.pytest_args, *(f"--deselect={test}" for test in settled)]
        asked = repr((release, arguments, self._sources))
        fingerprint = hashlib.sha256(asked.encode()).hexdigest()[:16]
        if (earlier := self._earlier(path, fingerprint)) and earlier.complete:
            return earlier, True
        with self.store.environment(release.install, release.python) as environment:
            earlier = self._earlier(path, fingerprint)  # another sweep may have had it meanwhile
            if earlier and earlier.complete:
                return earlier, True
            return self._go_on(release, environment, arguments, fingerprint, earlier), False

    def _earlier(self, path: Path, fingerprint: str) -> Run | None:
        """What the same code and arguments have left."""
        earlier = file.read(path) if path.exists() else None
        return (
            earlier if earlier and earlier.setting.sweep == fingerprint and not self.again else None
        )

    def _go_on(
        self,
        release: ReleaseSet,
        environment: Environment,
        arguments: list[str],
        fingerprint: str,
        begun: Run | None,
    ) -> Run:
        done = _done(begun) if begun else {}

        def store(run: Run) -> Run:
            setting = dataclasses.replace(
                begun.setting if begun else run.setting, sweep=fingerprint
            )
            records = done | {name: _compact(r, setting.seed) for name, r in run.records.items()}
            is_part = self.keep_others and bool(self.pytest_args or not run.complete)
            return keep(
                self.results_of(release), Run(setting, records, run.complete), lambda _: is_part
            )

        rest = [*_narrowed(arguments, release.only), *(f"--deselect={test}" for test in done)]
        try:
            return store(trial.run(environment, rest, here=self.here, keep=store))
        except NoResults as error:
            if not (begun and done and error.selected_nothing):
                raise
            return store(Run(begun.setting, {}, complete=True))


def _done(interrupted: Run) -> dict[str, Record]:
    """The tests that need not run again. pytest deselects by the start of an id, so only those with
    parameters, whose ids have a clear end."""
    return {
        name: record
        for name, record in interrupted.records.items()
        if name.endswith("]") and record.date >= interrupted.setting.started
        if not record.has_failed
    }


def keep(path: Path, run: Run, stays: Callable[[str], bool]) -> Run:
    """Writes the run, with the earlier results that it didn't repeat and that should stay.

    Results of other versions cannot share its head, so they are set aside.
    """
    earlier = file.read(path) if path.exists() else None
    if earlier and not _alike(earlier, run):
        file.set_aside(path)
        earlier = None
    kept = earlier.records if earlier else {}
    records = {name: record for name, record in kept.items() if stays(name)} | run.records
    setting = run.setting
    if earlier and records.keys() != run.records.keys():  # it holds more than it selected
        setting = dataclasses.replace(setting, selection=earlier.setting.selection)
    run = dataclasses.replace(run, setting=setting, records=dict(sorted(records.items())))
    file.write(path, run)
    return run


def _narrowed(arguments: Sequence[str], only: str | None) -> list[str]:
    """pytest keeps the last -k alone, so a set's own selection is joined with the user's."""
    words = list(arguments)
    if only is None:
        return words
    for index, word in reversed(list(enumerate(words))):
        if word.startswith("-k"):
            theirs = word[2:].removeprefix("=") or "".join(words[index + 1 : index + 2])
            return [*words, "-k", f"({theirs}) and ({only})" if theirs else only]
    return [*words, "-k", only]


def _compact(record: Record, seed: int) -> Record:
    """Tracebacks are most of a file, and name paths of this machine. Signatures say enough."""
    pieces = [piece.partition(' File "') for piece in record.signature.split(text.CUT)]
    return dataclasses.replace(
        record,
        failure=record.failure if record.has_failed else "",
        signature=text.CUT.join(piece[0] for piece in pieces) + text.CUT * bool(pieces[-1][1]),
        rerun=record.rerun if seed else "",  # without a seed, the test's id says it all
        duration=round(record.duration, 1),
    )


def _alike(first: Run, second: Run) -> bool:
    """Older files record fewer packages."""
    ones, others = first.setting.versions, second.setting.versions
    in_both = (ones.keys() & others.keys()) - {"multirank"}
    return first.setting.device == second.setting.device and all(
        ones[name] == others[name] for name in in_both
    )
