"""Which exceptions behind a failure are its causes, and which only happen to be near it."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import FrameType

_ALWAYS_LIBRARIES = ("torch", "torchao", "transformers")  # in a source tree too
_TEST_FRAMEWORKS = ("_pytest", "unittest")
_UNITTEST_SET_UP = ("_callSetUp", "_callTearDown", "_callCleanup")
_QUOTATION = re.compile(
    r"""(?<!\w)[bru]?(?P<quote>['"])(?:\\.|(?!(?P=quote))[^\\\n])*(?P=quote)"""  # a string's repr
    r"|(?<=[Rr]egex: ).*"  # what `pytest.raises` and `pytest.warns` expected
    r"|(?<=\n)(?!\s*assert |\s*\+ +(?:where|and) )[-+? ] .*"  # a line of a diff
)


def printed(error: BaseException) -> Iterator[BaseException]:
    """The exceptions that Python would print for `error`, outermost first."""
    seen: set[int] = set()
    waiting = [error]
    while waiting:
        link = waiting.pop(0)
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            earlier = _context(link) if link.__cause__ is None else link.__cause__
            waiting += [e for e in (earlier, *members(link)) if e is not None]


def strands(
    error: BaseException, above: Sequence[BaseException] = ()
) -> Iterator[list[BaseException]]:
    """Each way from `error` down to a first cause. Only a group makes more than one."""
    strand = [*above, error]
    cause = _cause(error)
    earlier = members(error) or ([] if cause is None else [cause])
    below = [link for link in earlier if not any(link is other for other in strand)]
    if not below:
        yield strand
    for link in below:
        yield from strands(link, strand)


def explicit(strand: Sequence[BaseException]) -> Iterator[BaseException]:
    """The start of a strand, as far as each link was named by the one before it."""
    yield strand[0]
    for outer, inner in itertools.pairwise(strand):
        if inner is not outer.__cause__ and not members(outer):
            return
        yield inner


def members(error: BaseException) -> list[BaseException]:
    found = getattr(error, "exceptions", ())
    return [e for e in found if isinstance(e, BaseException)] if isinstance(found, tuple) else []


def is_of_set_up(error: BaseException) -> bool:
    """Whether it came from a fixture, or unittest's set-up or teardown, while the test ran."""
    return any(
        _module(frame) == "_pytest.fixtures"
        or (_package(frame) == "unittest" and frame.f_code.co_name in _UNITTEST_SET_UP)
        for strand in strands(error)
        for link in strand
        for frame in _frames(link)
    )


def quoted_by(error: BaseException, text: str) -> list[str]:
    """What a test's assertion, whose description is `text`, says in words that are not its own.

    The longest comes first, since one may hold another.
    """
    if not _is_a_tests_assertion(error):
        return []
    handled = _context(error)
    said = [] if handled is None else [_message(handled)]
    found = [q for q in (*said, *(m[0] for m in _QUOTATION.finditer(text))) if q and q in text]
    return sorted(found, key=len, reverse=True)


def _cause(error: BaseException) -> BaseException | None:
    """An exception that was being handled is a cause if it was wrapped, or a library caught it."""
    if error.__cause__ is not None:
        return error.__cause__
    handled = _context(error)
    if handled is None or _is_a_tests_assertion(error):
        return None
    is_wrapped = bool(_message(handled)) and _message(handled) in _message(error)
    return handled if is_wrapped or any(map(_is_library, _frames(handled)[:1])) else None


def _context(error: BaseException) -> BaseException | None:
    return None if error.__suppress_context__ else error.__context__


def _is_a_tests_assertion(error: BaseException) -> bool:
    is_pytest_fail = any(kind.__name__ == "OutcomeException" for kind in type(error).__mro__)
    is_assertion = is_pytest_fail or isinstance(error, AssertionError)
    return is_assertion and not any(map(_is_library, _frames(error)[-1:]))


def _is_library(frame: FrameType) -> bool:
    if _package(frame) in _ALWAYS_LIBRARIES:
        return True
    path = PurePath(frame.f_code.co_filename)
    is_test = "@pytest_ar" in frame.f_globals or "/multirank/suite_files/" in path.as_posix()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed and not is_test and _package(frame) not in _TEST_FRAMEWORKS


def _frames(error: BaseException) -> list[FrameType]:
    """From the frame that caught it to the frame that raised it."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
