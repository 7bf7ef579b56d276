"""Runs the suite under some Python, from whatever folder."""

from __future__ import annotations

import configparser
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from multirank import folders
from multirank.errors import BadInput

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


def quietly(plugin: str, pytest_args: Sequence[str]) -> None:
    """For a plugin that looks at tests and starts no rank. Raises BadInput with pytest's words."""
    words = ["-p", plugin, "-qq", "--tb=short", "--disable-warnings", *pytest_args]
    done = subprocess.run(command(sys.executable, words), capture_output=True, errors="replace")
    if done.returncode == pytest.ExitCode.USAGE_ERROR:
        raise BadInput(done.stderr[done.stderr.find("ERROR: ") :].removeprefix("ERROR: ").strip())
    if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        said = (done.stdout or done.stderr).strip().splitlines()[-20:]
        raise BadInput("\n".join(["the suite could not be read:", *said]))


def feature_words() -> list[str]:
    lines = _setting("multirank_features").strip().splitlines()
    return [line.partition(":")[0] for line in lines]


def _in_suite(suite: Path, word: str) -> bool:
    """True of a misspelt test too, so that pytest says that it is missing."""
    return (suite / word.partition("::")[0]).is_relative_to(suite / "tests")


def _test_folders(suite: Path) -> list[str]:
    return [str(suite / folder) for folder in _setting("testpaths").split()]


def _setting(name: str) -> str:
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(folders.suite() / "pytest.ini")
    return settings["pytest"][name]
