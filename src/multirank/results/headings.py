"""Puts runs in order, and heads each with enough to tell it from the others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from packaging.version import InvalidVersion, Version

from multirank.base import installed
from multirank.results.record import Run, Setting


def in_order(runs: Iterable[Run]) -> list[Run]:
    """Oldest release first."""

    def key(run: Run) -> tuple[list[Version], str, str]:
        versions = [_version(run.setting.versions.get(name)) for name in installed.PACKAGES]
        return versions, run.setting.device, run.setting.started

    return sorted(runs, key=key)


def main_runs(runs: Sequence[Run]) -> list[Run]:
    """For each minor release of torch and each device, the run with the most tests. In order."""
    best: dict[object, Run] = {}
    for run in in_order(runs):
        key = _version(run.setting.versions.get("torch")).release[:2], run.setting.device
        if len(run.records) >= len(best.get(key, run).records):
            best[key] = run
    return in_order(best.values())


def of(runs: Sequence[Run]) -> list[list[str]]:
    """The lines of each heading. No two are alike."""
    settings = [run.setting for run in runs]
    found = [[_package(setting, "torch")] for setting in settings]
    for package in installed.PACKAGES[1:]:
        if any(setting.versions.get(package) for setting in settings):
            for lines, setting in zip(found, settings, strict=True):
                lines.append(_package(setting, package))
    for lines, setting in zip(found, settings, strict=True):
        lines.append(device(setting))
    others = sorted({name for setting in settings for name in setting.versions})
    extras = [
        _extras(setting, [name for name in others if name not in installed.PACKAGES], place)
        for place, setting in enumerate(settings, start=1)
    ]
    for extra in zip(*extras, strict=True):
        alike = defaultdict(list)
        for lines, line in zip(found, extra, strict=True):
            alike[tuple(lines)].append((lines, line))
        for group in alike.values():
            if len({line for _, line in group}) > 1:
                for lines, line in group:
                    lines.append(line)
    return found


def device(setting: Setting) -> str:
    return "GPU" if setting.device == "cuda" else setting.device


def gpus(setting: Setting) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(setting.gpus).items())


def _extras(setting: Setting, packages: Sequence[str], place: int) -> list[str]:
    """What may be added where headings are still alike, the most telling first."""
    day, _, time = setting.started.partition("T")
    return [
        *(_package(setting, name) for name in packages),
        gpus(setting) or "no GPU",
        setting.backend,
        f"{setting.nproc} ranks",
        day,
        time[:8],
        f"run {place}",
    ]


def _package(setting: Setting, name: str) -> str:
    found = setting.versions.get(name)
    return f"{name} {found}" if found else f"no {name}"


def _version(text: str | None) -> Version:
    try:
        return Version(text or "0")
    except InvalidVersion:
        return Version("0")
