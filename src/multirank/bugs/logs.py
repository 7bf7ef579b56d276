"""Reads a job's log as a stream: its errors and warnings, its timeouts and its versions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TextIO

from multirank.base import installed
from multirank.bugs import ranges

GAP = 30
"""This many ordinary lines part one error from the next."""
_PIECE = 1 << 19
_REMEMBERED_LINES = 100_000
_MOST_ERRORS = 4000
_LONGEST_LINE = 8000
_LONGEST_MESSAGE = 16_000

# The page is given these, so they must mean the same in JavaScript.
RANK = r"\[(?:rank|default) ?(\d+)\]:?"
FRAME = r'File \\?"([^"]+?)\\?", line \d+,? in ([\w<>.]+)'
RAISED = (
    r"(?<![\w.'\"`(])(?:\w+\.)*(?:\w*(?:[a-z0-9]|OS|IO|EOF)(?:Error|Exception)|KeyboardInterrupt"
    r"|exc\.\w+)(?::|$)|(?<![\w.] )\bException: |Fatal Python error: |what\(\): "
)
LIBRARY = (
    r".*(?:site|dist)-packages/(.*)"
    r"|(?:.*/|^)((?:torch|torchao|transformers|peft|accelerate|safetensors)/.*)"  # a source tree
)
HEADER = "Traceback (most recent call last)"

_CUES = (b"error", b"exception", b"traceback", b'file "', b"signal", b"watchdog", b"warn")
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\0\ufeff]")
_PREFIX = re.compile(
    r"[\s>|│]*(?:"
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*Z?\]?"  # a time
    r"|\[?(?P<level>[VIWE])\d{3,4} [\d:.]+ +(?:\d+ )?\S+:\d+\](?: \[[\d/_]+\])?"  # torch's loggers
    r"|E(?= {3}|$)"  # pytest
    r"|(?P<task>\[\d+,\d+\]<std\w+>:|\(\w+ pid=\d+[^)]*\)|[\w.-]*\d:(?=\s|$)))"  # MPI, Ray, Slurm
)
_RANK, _RAISED = re.compile(RANK), re.compile(RAISED)
_FRAMES = (
    re.compile(FRAME),
    re.compile(r"^File (\S+):\d+\S*, in (?:\S*\.)?(\w+)"),  # IPython
    re.compile(r"^\[?(\S+\.py)(?::\d+:?|\]\(\S+\))? in (\w+)"),  # pytest, rich and Colab
)
_IGNORED = "Exception ignored "
_WARNING = re.compile(rf"\wWarning: |\bWARN(?:ING)?\b|^Warning: |^{_IGNORED}|\[W\w* ")
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_DEATH = re.compile(r"Signal \d+ \(SIG|signal SIG(?!TERM)|exitcode ?: -(?:6|9|11)|Segmentation f")
_WATCHDOG = re.compile(
    r"Rank (?P<rank>\d+)\] Watchdog caught collective operation timeout: ?WorkNCCL\("
    r"(?:SeqNum=(?P<number>\d+), )?OpType=(?P<kind>\w+)(?:, NumelIn=(?P<size>\d+))?"
)
_WRAPPED = re.compile(r"operation timeout:\s*Work[^)]{0,200}\)")  # by a terminal
_PACKAGES = "|".join((*installed.PACKAGES, *installed.ALSO_RECORDED))
_VERSION = re.compile(
    rf"(?P<name>{_PACKAGES})(?:(?P<stated>"
    r"(?:\.?_*version_*|[`'\"]? version(?: \(\w+\?\))?)[`'\"]? ?[:=]? *|[`'\"]? ?(?:==?|:) *"
    r")|[ \t]+|-)['\"v]?(?P<version>\d+\.\d+(?P<patch>\.\d+)?[\w.+]*)"
    r"(?P<wheel>(?:%2b[\w.]+)?-(?:\d+-)?(?:cp3|py3|info))?"
)
_NOT_IN_USE = re.compile(
    r"(?:[\w-]|\b(?:upgrade to|install|requires?|since|from|in|until|before|after|collecting"
    r"|uninstall\w+|installation:|satisfied:) [`'\"]?)\Z"
)


@dataclass
class Printed:
    """What one rank printed of one error, with its causes; or of one warning."""

    rank: str = ""
    """Empty where the log does not say."""
    is_warning: bool = False
    at: int = 0
    """The number of ordinary lines before it."""
    lines: dict[str, None] = field(default_factory=dict)
    """Of its messages, from the name of the first exception on."""
    headline: str = ""
    """The first line of its last exception."""
    frames: dict[tuple[str, str], None] = field(default_factory=dict)
    """Each a file and a function."""
    is_whole: bool = False
    """Whether its traceback is there from the start."""
    is_chained: bool = False
    size: int = 0
    quiet_for: int = 0
    after_frame: bool = False

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def say(self, line: str) -> None:
        if self.size < _LONGEST_MESSAGE:
            # The same words may come again after others, so only a repeated exception is dropped.
            self.lines[line if _RAISED.match(line) else line + " " * (line in self.lines)] = None
            self.size += len(line)


@dataclass(frozen=True)
class Collective:
    """One in which NCCL's watchdog found a rank."""

    kind: str
    number: int | None
    size: int | None


class Log:
    def __init__(self, stream: TextIO) -> None:
        """Raises ValueError, with the cause, for what is no log."""
        self.versions: dict[str, str] = {}
        self.ranks: set[int] = set()
        self.timeouts: dict[int, Collective] = {}
        self._open: dict[str, Printed] = {}
        self._closed: dict[tuple[object, ...], Printed] = {}
        self._loose = Printed()
        self._ordinary = 0
        for piece in self._pieces(stream):
            text = _CONTROL.sub("", piece).replace("\xa0", " ")
            for line in _WRAPPED.sub(lambda found: found[0].replace("\n", ""), text).splitlines():
                # A collector may have stored a whole traceback as one string of JSON.
                for part in line.split("\\n") if "\\n  File \\" in line else [line]:
                    self._read(part)
        for rank in list(self._open):
            self._close(rank)
        self.printed = sorted(self._closed.values(), key=lambda one: one.at)
        """In order. A few lines with no exception are taken for a message that was pasted."""
        if self._ordinary <= GAP and all(one.is_warning for one in self.printed):
            self.printed += [self._loose] if self._loose.lines else []

    def _pieces(self, stream: TextIO) -> Iterator[str]:
        """Most of a large log has no error, or repeats itself but for its numbers."""
        seen: set[int] = set()
        was_news, piece = True, stream.read(_PIECE)
        if len(piece) < _PIECE and not piece.strip():
            raise ValueError("it is empty")
        if "\0" in piece[:64].strip("\0"):
            raise ValueError("it is not text: unpack it, or convert it to UTF-8")
        while piece := piece + stream.readline(_PIECE):
            lowered = piece.encode(errors="replace").lower()
            lines = set(map(hash, lowered.translate(None, b"0123456789").splitlines()))
            is_news = b"watchdog" in lowered or not lines <= seen
            if is_news:
                seen = lines if len(seen) > _REMEMBERED_LINES else seen | lines
                self._note_versions(_CONTROL.sub("", lowered.decode()))
                is_news = any(cue in lowered for cue in _CUES)
            if is_news or was_news:
                yield piece
            else:
                self._ordinary += piece.count("\n")
            was_news, piece = is_news, stream.read(_PIECE)

    def _note_versions(self, lowered: str) -> None:
        for found in _VERSION.finditer(lowered):
            before = lowered[max(found.start() - 20, 0) : found.start()].removesuffix("py")
            is_folder = before.endswith("/") and not found["wheel"]
            if (found["patch"] or found["stated"]) and not (
                is_folder or _NOT_IN_USE.search(before)
            ):
                text = found["version"].removesuffix(".dist").rstrip(".")
                try:
                    ranges.version_of(found["name"], text)
                except ValueError:
                    continue
                self.versions[found["name"]] = text

    def _read(self, raw: str) -> None:
        rank, level, line = _without_prefixes(raw)
        if rank.isdigit():
            self.ranks.add(int(rank))
        if not line.strip("^~") or line.startswith("frame #"):
            return
        if timeout := _WATCHDOG.search(line):
            self._note_timeout(rank, timeout)
        frame = next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None)
        raised = _RAISED.search(line) or timeout or _DEATH.search(line)
        warning = _WARNING.search(line, 0, raised.start() if raised else len(line))
        is_warning = level in ("V", "I", "W") or warning is not None
        one = self._open.get(rank)
        if one and _ends_before(one, line, is_warning, bool(raised and not frame)):
            self._close(rank)
            one = None
        if one is None and (is_warning or frame or raised or HEADER in line):
            one = self._open[rank] = Printed(rank, is_warning, self._ordinary)
        if one is None:
            self._ordinary += 1
            self._loose.say(line)
            self._loose.headline = self._loose.headline or line
        else:
            self._add(one, line, frame, raised)

    def _add(
        self, one: Printed, line: str, frame: re.Match[str] | None, raised: re.Match[str] | None
    ) -> None:
        is_source, one.after_frame = one.after_frame, frame is not None
        if line.startswith(("raise ", "assert ", "except ")):
            return
        if frame:
            one.frames[frame[1], frame[2]] = None
        if raised and (not frame or raised.start() < frame.start()):  # ranks write into each other
            message = line[raised.start() if raised.re is _RAISED else 0 :]
            one.say(message)
            one.headline = message if one.is_chained or not one.headline else one.headline
            one.is_chained = False
        elif HEADER in line:
            one.is_whole |= f"{HEADER}:" in line and not one.headline
        elif line.startswith(_CHAINED):
            one.is_chained = True
        elif not frame:
            if not is_source:
                if (one.headline and not one.is_chained) or (one.is_warning and not one.frames):
                    one.say(line)
                one.quiet_for += 1
                self._ordinary += 1
            return
        one.quiet_for, one.at = 0, self._ordinary

    def _close(self, rank: str) -> None:
        one = self._open.pop(rank)
        if one.lines:
            key = (rank, one.is_warning, len(one.frames), re.sub(r"\d+", "", one.text[:400]))
            self._closed.pop(key, None)
            self._closed[key] = one
        if len(self._closed) > _MOST_ERRORS:
            warnings = (key for key, each in self._closed.items() if each.is_warning)
            del self._closed[next(warnings, next(iter(self._closed)))]

    def _note_timeout(self, rank: str, found: re.Match[str]) -> None:
        """The watchdog's own number is the rank in one group, so torch's prefix goes first."""
        number, size = (int(text) if text else None for text in (found["number"], found["size"]))
        collective = Collective(found["kind"], number, size)
        if rank.isdigit() or not self.ranks or collective not in self.timeouts.values():
            self.timeouts.setdefault(int(rank if rank.isdigit() else found["rank"]), collective)


def in_library(file: str) -> str:
    """Its path from its package on, so that no folder of the user's counts. Else empty."""
    found = re.match(LIBRARY, file.replace("\\", "/"))
    return found[1] or found[2] or "" if found else ""


def _ends_before(one: Printed, line: str, is_warning: bool, is_raised: bool) -> bool:
    if one.quiet_for > GAP * (1 if one.headline or not one.frames else 10):  # rich quotes source
        return True
    if one.is_chained:
        return False
    is_open = not one.headline and (one.is_whole or bool(one.frames))
    if HEADER in line:
        if one.is_warning:
            return not (is_warning or one.text.startswith(_IGNORED)) or bool(one.frames)
        is_quoted = "(RANK " in line or one.headline.endswith("ProcessRaisedException:")
        # Ranks that have no prefix print into each other's tracebacks.
        return not is_quoted and not (is_open and not one.rank)
    if is_open:
        return False
    return is_warning or (one.is_warning and (is_raised or line.startswith("File ")))


def _without_prefixes(line: str) -> tuple[str, str, str]:
    """The rank, the level of torch's logger, and the rest."""
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    rank = level = ""
    if named := _RANK.search(line):
        rank, line = named[1], _RANK.sub("", line)
    start = 0
    while prefix := _PREFIX.match(line, start):
        rank, level, start = rank or prefix["task"] or "", prefix["level"] or level, prefix.end()
    return rank, level, line[start:].lstrip(">|│ \t").rstrip("│ \t")
