"""Writes and reads the results file: JSON Lines, so that a killed run keeps what had finished."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

from multirank.base.errors import BadInput
from multirank.results.record import Record, Run, Setting

FORMAT = "multirank-results"
VERSION = 1
_ALWAYS_SAID = (
    "versions",
    "torch_commit",
    "machine",
    "cores",
    "gpus",
    "sweep",
    "started",
    "device",
    "backend",
    "nproc",
)


class BadResults(BadInput):
    """Its text names the file and the cause."""


class Writer:
    """Raises OSError, and leaves the file with whole lines, if the disk is full."""

    def __init__(self, path: Path, setting: Setting) -> None:
        _refuse_other_files(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb", buffering=0)
        self._whole = 0
        fields = dataclasses.asdict(setting)
        said = {name: value for name, value in fields.items() if value or name in _ALWAYS_SAID}
        self._line({"format": FORMAT, "version": VERSION, **said})

    def add(self, record: Record) -> None:
        self._line({name: value for name, value in dataclasses.asdict(record).items() if value})

    def close(self, *, complete: bool) -> None:
        self._line({"complete": complete})
        self._file.close()

    def _line(self, data: dict[str, Any]) -> None:
        left = line = (json.dumps(data, separators=(",", ":")) + "\n").encode()
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError:
            with self._file, contextlib.suppress(OSError):
                self._file.truncate(self._whole)
            raise
        self._whole += len(line)


def set_aside(path: Path) -> Path | None:
    """Moves an earlier run out of a new one's way, and returns where to. Raises OSError.

    A file in which no test ran, as after a mistyped path, does not push out one in which some did.
    """
    _refuse_other_files(path)
    if not path.is_file() or not path.stat().st_size:
        return None
    previous = path.with_name(f"{path.name}.previous")
    _refuse_other_files(previous, previous.name)
    with contextlib.suppress(BadResults):  # what can't be read may still be mended by hand
        verdicts = {record.verdict for record in read(path).records.values()}
        if not verdicts or (verdicts <= {"error", "skipped"} and previous.exists()):
            return previous if previous.exists() else None
    if path.is_symlink():
        shutil.copyfile(path, previous)
    else:
        path.replace(previous)
    return previous


def write(path: Path, run: Run) -> None:
    """Replaces the file whole, or not at all."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        writer = Writer(draft, run.setting)
        for record in run.records.values():
            writer.add(record)
        writer.close(complete=run.complete)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise BadResults(f"{path} could not be written: {error.strerror}") from None


def read(path: Path) -> Run:
    """A file that stops at the end of a line is an incomplete run; one that stops within is bad."""
    lines = [(n, line) for n, line in enumerate(_text(path).split("\n"), start=1) if line.strip()]
    if not lines:
        raise BadResults(f"{path}: the file is empty")
    if FORMAT not in lines[0][1]:
        raise BadResults(f"{path}: not a multirank results file")
    run = None
    for number, line in lines:
        try:
            data = json.loads(line)
        except (json.JSONDecodeError, RecursionError):
            cause = "the file is cut short in" if number == lines[-1][0] else "broken JSON in"
            raise BadResults(f"{path}: {cause} line {number}") from None
        try:
            if not isinstance(data, dict):
                raise ValueError("expected an object")
            if run is None:
                run = Run(_setting(data), {}, complete=False)
            elif "format" in data:
                raise ValueError("a second run starts here: keep one run in a file")
            elif "complete" in data:
                run.complete = data["complete"] is True
            else:
                record = Record.from_dict(data)
                run.records[record.id] = record
        except ValueError as error:
            raise BadResults(f"{path}: line {number}: {error}") from None
    assert run is not None
    return run


def _setting(data: dict[str, Any]) -> Setting:
    version = data.get("version")
    if data.get("format") != FORMAT or type(version) is not int or version < 1:
        raise ValueError("not a multirank results file")
    if version > VERSION:
        raise ValueError(f"format version {version} is newer than {VERSION}: upgrade multirank")
    return Setting.from_dict(data)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return data.decode(json.detect_encoding(data))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadResults(f"{path}: the compressed file is cut short or damaged") from None
    except OSError as error:
        raise BadResults(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadResults(f"{path}: not a multirank results file: it is not text") from None


def _refuse_other_files(path: Path, subject: str = "it") -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if FORMAT.encode() not in file.read(100):
                text = f"{subject} is not a results file, so it will not be overwritten"
                raise FileExistsError(0, text)
