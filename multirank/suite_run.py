"""The command line that runs the suite under some Python, from whatever folder."""

from __future__ import annotations

import configparser
from collections.abc import Sequence
from pathlib import Path

from multirank import folders

# `python -m pytest` would put the current folder on sys.path, where it could shadow anything.
_PYTEST = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
_TAKES_A_PATH = ("--ignore", "--ignore-glob")
_TAKES_OTHER_TEXT = ("--deselect", "-k", "-m")


def command(python: str, pytest_args: Sequence[str]) -> list[str]:
    suite = folders.suite()
    words, names_tests = [], False
    for before, word in zip(["", *pytest_args], pytest_args, strict=False):
        option, equals, value = word.partition("=")
        if equals and option in _TAKES_A_PATH and _in_suite(suite, value):
            word = f"{option}={suite / value}"
        elif before not in _TAKES_OTHER_TEXT and _in_suite(suite, word):
            names_tests |= before not in _TAKES_A_PATH
            path, separator, test = word.partition("::")
            word = f"{suite / path}{separator}{test}"
        words.append(word)
    return [
        *(python, "-c", _PYTEST),
        *("-c", str(suite / "pytest.ini"), f"--rootdir={suite}"),
        *("-o", f"cache_dir={folders.cache() / 'pytest'}"),
        *([] if names_tests else _test_folders(suite)),
        *words,
    ]


def command_here(python: str, pytest_args: Sequence[str]) -> list[str]:
    """For the tests of the project in the current folder, where multirank is not installed."""
    return [python, "-m", "pytest", "-p", "multirank.plugin", *pytest_args]


def _in_suite(suite: Path, word: str) -> bool:
    """True of a misspelt test too, so that pytest says that it is missing."""
    return (suite / word.partition("::")[0]).is_relative_to(suite / "tests")


def _test_folders(suite: Path) -> list[str]:
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(suite / "pytest.ini")
    return [str(suite / folder) for folder in settings["pytest"]["testpaths"].split()]
