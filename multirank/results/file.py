"""Writes and reads the results file: JSON Lines, so that a killed run keeps what had finished."""

from __future__ import annotations

import dataclasses
import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from multirank.errors import BadInput
from multirank.results.record import Record, Run, Setting

FORMAT = "multirank-results"
VERSION = 1


class BadResults(BadInput):
    """Its text names the file and the cause."""


class Writer:
    def __init__(self, path: Path, setting: Setting) -> None:
        if path.is_file() and path.stat().st_size and not _looks_like_results(path):
            raise FileExistsError(0, "it is not a results file, so it will not be overwritten")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", encoding="utf-8", buffering=1)
        self._line({"format": FORMAT, "version": VERSION, **dataclasses.asdict(setting)})

    def add(self, record: Record) -> None:
        self._line({name: value for name, value in dataclasses.asdict(record).items() if value})

    def close(self, *, complete: bool) -> None:
        self._line({"complete": complete})
        self._file.close()

    def _line(self, data: dict[str, Any]) -> None:
        self._file.write(json.dumps(data, separators=(",", ":")) + "\n")


def write(path: Path, run: Run) -> None:
    """Replaces the file whole, or not at all."""
    draft = path.with_name(f".{path.name}.draft")
    writer = Writer(draft, run.setting)
    for record in run.records.values():
        writer.add(record)
    writer.close(complete=run.complete)
    draft.replace(path)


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


def _looks_like_results(path: Path) -> bool:
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(100)
