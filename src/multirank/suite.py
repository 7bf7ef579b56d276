"""The suite, which the package carries as data: where its files are, and how to run it."""

from __future__ import annotations

import configparser
import importlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import pytest

from multirank.base import machine
from multirank.base.errors import BadInput

PACKAGE = Path(__file__).resolve().parent

# From the suite's root. No other module names one of its files.
REPORTS = "tests/issues"
GRID, ARCHITECTURES = "tests/combinations", "tests/architectures"
SKELETON = "tests/issues/skeleton.txt"
REGISTRY = "fixtures/bugs.py"
CATALOGUE = "fixtures/catalogue.json"
CATALOGUE_PAGE = "docs/catalogue.md"
UNREPORTED = "docs/{}.md"
RELEASE_SETS = "releases/sets.ini"
PREFLIGHT, REDUCING = "fixtures.preflight.planning", "fixtures.grid.reducing"
SETTINGS = ("pytest.ini", "pairs.txt", "default.txt", "smoke.txt")
"""Besides Python's, the files that decide what a run does."""
BYSTANDERS = ("benchmark", "scripts", "tests/harness")
"""These have no say in what a test of the suite does."""


PACKAGED = PACKAGE / "suite_files"


def root() -> Path:
    """Inside the package when that was installed from a wheel, and else the checkout."""
    return PACKAGED if PACKAGED.is_dir() else PACKAGE.parents[1]


def clone() -> Path:
    """The suite, for a command that changes it."""
    if PACKAGED.is_dir():
        raise BadInput("this changes the suite, so it needs a clone: pip install -e . in one")
    return root()


def stored_runs() -> list[Path]:
    return sorted((root() / RELEASE_SETS).parent.glob("*.jsonl"))


def load(module: str) -> ModuleType:
    """Imports a part of the suite, here and on the ranks that this process starts."""
    if str(root()) not in sys.path:
        sys.path.insert(0, str(root()))
    return importlib.import_module(module)


def setting(name: str) -> list[str]:
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(root() / "pytest.ini")
    return settings["pytest"][name].split()


# `python -m pytest` would put the current folder on sys.path, where it could shadow anything.
_PYTEST = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
_TAKES_A_PATH = ("--ignore", "--ignore-glob")
_TAKES_OTHER_TEXT = ("--deselect", "-k", "-m")


def command(python: str, pytest_args: Sequence[str]) -> list[str]:
    home = root()
    words, names_tests = [], False
    for before, word in zip(["", *pytest_args], pytest_args, strict=False):
        option, equals, value = word.partition("=")
        if equals and option in _TAKES_A_PATH and _in_suite(home, value):
            word = f"{option}={home / value}"
        elif before not in _TAKES_OTHER_TEXT and _in_suite(home, word):
            names_tests |= before not in _TAKES_A_PATH
            path, separator, test = word.partition("::")
            word = f"{home / path}{separator}{test}"
        words.append(word)
    return [
        *(python, "-c", _PYTEST),
        *("-c", str(home / "pytest.ini"), f"--rootdir={home}"),
        *("-o", f"cache_dir={machine.cache() / 'pytest'}"),
        *([] if names_tests else [str(home / folder) for folder in setting("testpaths")]),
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


def _in_suite(home: Path, word: str) -> bool:
    """True of a misspelt test too, so that pytest says that it is missing."""
    return (home / word.partition("::")[0]).is_relative_to(home / "tests")
