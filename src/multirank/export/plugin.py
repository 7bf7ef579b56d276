"""A pytest plugin that writes the one selected test to a folder, in place of running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from multirank.export import folder

_MOST_CHOICES = 12


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--multirank-export", type=Path, metavar="FOLDER")


@contextlib.contextmanager
def set_up(item: pytest.Item) -> Iterator[None]:
    """As in a run, with a report of the setup: `tmp_path` reads it as it is torn down."""
    call = pytest.CallInfo.from_call(lambda: item.ihook.pytest_runtest_setup(item=item), "setup")
    item.ihook.pytest_runtest_makereport(item=item, call=call)
    try:
        if call.excinfo:
            raise call.excinfo.value
        yield
    finally:
        item.ihook.pytest_runtest_teardown(item=item, nextitem=None)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    if session.testsfailed:
        return None  # pytest reports what it could not collect
    if len(session.items) != 1:
        choices = "".join(f"\n  {item.nodeid}" for item in session.items[:_MOST_CHOICES])
        raise pytest.UsageError(f"name one test; this selects {len(session.items)}{choices}")
    item = session.items[0]
    assert isinstance(item, pytest.Function)
    try:
        with set_up(item):
            files = folder.files(item)
    except (ValueError, pytest.fail.Exception, pytest.skip.Exception) as error:
        raise pytest.UsageError(f"{item.nodeid} cannot be exported: {error}") from None
    for name, text in files.items():
        path = session.config.option.multirank_export / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise pytest.UsageError(f"{path}: {error.strerror}; the folder is not whole") from None
    return True
