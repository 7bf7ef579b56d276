"""Reads a job's log as a stream, and finds the errors and the versions in it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from packaging.version import InvalidVersion, Version

from multirank.base.failure import Failure

_READ = 1 << 20
_OVERLAP = 1 << 18
"""Each piece is read with this much of the one before, so that no traceback is cut in two."""
_REMEMBERED_LINES = 100_000
_LONGEST_LINE = 8000
_LONGEST_MESSAGE = 32_000
_GAP = 30
"""This many ordinary lines part one error from the next."""

_CUES = (b"error", b"exception", b"traceback", b'file "', b"signal")
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\0\ufeff]")
_RANK = r"\[(?:rank|default)\s?\d+\]:?|\[\d+,\d+\]<std\w+>:|\(\w+ pid=\d+[^)]*\)|[\w.-]*\d:(?=\s|$)"
_PREFIX = re.compile(
    r"[\s>|│]*(?:"
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*Z?\]?"  # a time
    r"|[VIWE]\d{4} [\d:.]+ +\d+ \S+:\d+\]"  # torch's own logger
    r"|E(?= {3}|$)"  # pytest
    rf"|(?P<rank>{_RANK}))"
)
_FRAMES = (
    re.compile(r'File "(?P<file>[^"]+)", line \d+,? in (?P<function>[\w<>.]+)'),
    re.compile(r"^File (?P<file>\S+):\d+\S*, in (?:\S*\.)?(?P<function>\w+)"),  # IPython
    re.compile(r"^(?P<file>\S+\.py):\d+:? in (?P<function>\w+)"),  # pytest and rich
)
_EXCEPTION = re.compile(r"(?:Error|Exception)(?::|$)")
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_VERSIONS = [
    re.compile(
        rf"({name})(?:\.?_*version_*|[`'\"]? version)?[`'\"]?[ \t]*(?:==?|:|-)?[ \t]*['\"v]?"
        r"(\d+\.\d+\.\d+[\w.+]*)".encode()
    )
    for name in ("torch(?:ao)?", "transformers")
]
_NOT_IN_USE = re.compile(rb"([\w-]|(upgrade to|install|requires?|since|from|in|until) `?)$")


@dataclass
class _Error:
    """What one rank printed of one error, with its causes."""

    places: dict[str, None] = field(default_factory=dict)
    lines: dict[str, None] = field(default_factory=dict)
    size: int = 0
    raised: bool = False
    after_frame: bool = False
    quiet_for: int = 0

    def ends_before(self, line: str, is_frame: bool) -> bool:
        if "Traceback (most recent call last)" in line:
            return self.quiet_for > _GAP or (self.raised and bool(self.places))
        starts = is_frame or _EXCEPTION.search(line) is not None
        return self.size > _LONGEST_MESSAGE or (starts and self.quiet_for > _GAP)

    def add(self, line: str, frame: re.Match[str] | None) -> None:
        is_source, self.after_frame = self.after_frame, frame is not None
        self.quiet_for += 1
        if frame:
            self.places |= dict.fromkeys(frame.groups())
            self.quiet_for, line = 0, line[: frame.start()]  # ranks also write into each other
        if line.startswith(("raise ", "assert ")):
            return
        if _EXCEPTION.search(line):
            self.raised, self.quiet_for = True, 0
        elif line.startswith(_CHAINED):
            self.raised, self.quiet_for = False, 0
        elif is_source or frame:
            return
        if line not in self.lines:
            self.lines[line] = None
            self.size += len(line)

    def as_failure(self) -> Failure:
        return Failure(["\n".join(self.lines)], list(self.places))


class Log:
    """`failures()` reads it, once. After that, `versions` has those that the log names."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.versions: dict[str, str] = {}

    def failures(self) -> Iterator[Failure]:
        """Some come twice. Raises ValueError, with the cause, for what is no log."""
        seen: set[int] = set()
        for count, piece in enumerate(self._pieces()):
            # Most of a large log repeats itself, but for its numbers.
            lines = set(map(hash, piece.translate(None, b"0123456789").splitlines()))
            if lines <= seen:
                continue
            seen = lines if len(seen) > _REMEMBERED_LINES else seen | lines
            lowered = piece.lower()
            self._note_versions(lowered)
            if count == 0 or any(cue in lowered for cue in _CUES):
                yield from failures_in(piece.decode(errors="replace"))

    def _pieces(self) -> Iterator[bytes]:
        piece = self._stream.read(_READ)
        if len(piece) < _READ and not piece.strip():
            raise ValueError("it is empty")
        if b"\0" in piece[:64].strip(b"\0"):
            raise ValueError("it is not UTF-8 text: unpack it, or convert it from UTF-16")
        yield piece
        while more := self._stream.read(_READ):
            yield (piece := piece[-_OVERLAP:] + more)

    def _note_versions(self, lowered: bytes) -> None:
        for found in (found for pattern in _VERSIONS for found in pattern.finditer(lowered)):
            name, text = found[1].decode(), found[2].decode().removesuffix(".dist").rstrip(".")
            before = lowered[max(found.start() - 16, 0) : found.start()].removesuffix(b"py")
            if name not in self.versions and not _NOT_IN_USE.search(before) and _is_version(text):
                self.versions[name] = text


def failures_in(text: str) -> Iterator[Failure]:
    """The errors in a text, each rank's lines put together again."""
    by_rank: dict[str, _Error] = {}
    for raw in _CONTROL.sub("", text).replace("\xa0", " ").splitlines():
        rank, line = _without_prefixes(raw)
        if not line.strip("^~"):
            continue
        frame = next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None)
        error = by_rank.setdefault(rank, _Error())
        if error.ends_before(line, frame is not None):
            yield error.as_failure()
            error = by_rank[rank] = _Error()
        error.add(line, frame)
    yield from (error.as_failure() for error in by_rank.values())


def _without_prefixes(line: str) -> tuple[str, str]:
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    rank, start = "", 0
    while prefix := _PREFIX.match(line, start):
        rank, start = prefix["rank"] or rank, prefix.end()
    return rank, line[start:].lstrip(">|│ \t").rstrip("│ \t")


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True
