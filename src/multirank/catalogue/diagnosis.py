"""The answer of `multirank explain`: what ended a job, and which known bug that is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from multirank.bugs import logs
from multirank.bugs.entries import Entry
from multirank.bugs.logs import Log, Printed
from multirank.catalogue import advice, listing, matching, versions
from multirank.catalogue.versions import Versions

_ROLES = ("cause", "waiting", "echo", "launcher")
_SURVIVED = "The job went on after this, or it was only a warning."
_SILENT = (
    "Bugs that raise nothing leave no trace in a log: `multirank bugs --recipe` lists them, and "
    "`multirank check` looks for them."
)


class Diagnosis:
    def __init__(self, log: Log, known: Sequence[Entry], installed: Versions) -> None:
        self._log, self._installed = log, installed
        # A launcher or a logger may repeat an error's first line, without what tells it apart.
        full = {_gist(one): one for one in log.printed if one.frames and not one.is_warning}
        printed = [
            one
            for one in log.printed
            if one.frames or _gist(one) not in full or one.size > full[_gist(one)].size
        ]
        errors = [one for one in printed if not one.is_warning]
        self._kinds = {id(one): advice.kind_of(one.text) for one in errors}
        last = self._last(errors)
        self.error = min(last, key=self._precedence, default=None)
        """The one to look at: of the ranks' last errors, the first that is no consequence."""
        found: list[matching.Match] = []
        tried: dict[object, list[matching.Match]] = {}
        fatal = set(map(id, last))
        for one in printed:
            key = (one.text, one.is_whole, *one.frames)
            if key not in tried:
                tried[key] = matching.in_print(one, known, log.versions)
            found += tried[key] if id(one) in fatal else self._survived(tried[key])
        # The log may be from another machine, so what is installed here only sets the order.
        found = matching.best(found, log.versions or installed)
        self.matches = [match for match in found if match.sure] or sorted(
            found, key=lambda match: match.doubt == _SURVIVED
        )
        self.is_sure = any(match.sure for match in found)

    @staticmethod
    def _survived(found: Sequence[matching.Match]) -> list[matching.Match]:
        return [replace(match, doubt=_SURVIVED) for match in found if match.sure]

    def _last(self, errors: Sequence[Printed]) -> list[Printed]:
        """Those that no later error shows the job to have outlived."""
        latest: dict[str, Printed] = {}
        waiting: dict[str, Printed] = {}
        for one in errors:
            role = self._kinds[id(one)].role
            if role in ("cause", "waiting"):
                (latest if role == "cause" else waiting)[one.rank] = one
        final = max(latest.values(), key=lambda one: one.at, default=None)

        def is_outlived(one: Printed) -> bool:
            if final is None or self._kinds[id(one)].role != "cause":
                return False
            # With each, the ordinary lines that it takes: the ranks of a job fail together.
            others = [(latest[one.rank], 0), (final, 3 * logs.GAP)]
            others += [(waiting[one.rank], logs.GAP)] if one.rank and one.rank in waiting else []
            return any(
                other.at - one.at > lines and not _are_alike(one, other) for other, lines in others
            )

        return [one for one in errors if not is_outlived(one)]

    def _precedence(self, one: Printed) -> tuple[int, bool]:
        return _ROLES.index(self._kinds[id(one)].role), not one.frames

    def as_data(self) -> dict[str, object]:
        matches = [
            listing.as_data(match.entry)
            | {"sure": match.sure, "line": match.line, "doubt": match.doubt}
            | {"log_has_it": versions.have(self._log.versions, match.entry)}
            | {"installed_has_it": versions.have(self._installed, match.entry)}
            for match in self.matches
        ]
        return {
            "result": "match" if self.is_sure else "possibly" if matches else "none",
            "matches": matches,
            "error": self.error and dict(self._about(self.error)),
            "collectives": list(advice.collectives(self._log)),
            "log": self._log.versions,
            "installed": self._installed,
        }

    def as_text(self) -> str:
        sources = {"in the log": self._log.versions, "installed": self._installed}
        blocks = [matching.as_text(match, sources) for match in self.matches]
        if self.is_sure:
            return "\n\n".join(blocks)
        opening = f"No known bug {'surely ' * bool(blocks)}matches this log."
        if self.error is None:
            lines = [f"{opening} It holds no error.", _SILENT]
            return "\n\n".join(["\n".join(map(listing.wrapped, lines)), *blocks])
        *facts, step = (f"{name}: {text}" for name, text in self._about(self.error))
        lines = [listing.wrapped(x, "  ") for x in (*facts, *advice.collectives(self._log), step)]
        return "\n\n".join(["\n".join([opening, *lines]), *blocks])

    def _about(self, error: Printed) -> Iterator[tuple[str, str]]:
        kind = self._kinds[id(error)]
        first, *rest = error.text[error.text.find(error.headline) :].splitlines()
        # Dynamo and the checkpointer put the error that they wrap on a later line.
        inner = [line for line in rest if re.match(logs.RAISED, line)][:1]
        message = [first, *(inner or rest[: 2 * first.endswith(":")])]
        yield "error", matching.quoted(" ".join(message))
        if error.rank.isdigit() and not self._log.timeouts:
            yield "on", f"rank {error.rank}"
        own = [frame for frame in error.frames if not re.search(r"-packages|^<|/python3", frame[0])]
        if own and kind.role != "launcher":
            yield "your last frame", matching.quoted(f"{own[-1][0]}, in {own[-1][1]}")
        if kind is not advice.OTHER:
            yield "kind", kind.name
        yield "next", kind.step


def _are_alike(one: Printed, other: Printed) -> bool:
    """Of one error, as when it is logged and then raised, or wrapped in another."""
    return _gist(one).partition(": ")[2][:60] in re.sub(r"\d+", "", other.text)


def _gist(one: Printed) -> str:
    return re.sub(r"\d+", "", one.headline)
