"""Which tests a run asked for, as text that is the same from any folder and on any machine."""

from __future__ import annotations

import os
import shlex

import pytest

_OPTIONS = {
    "keyword": "-k",
    "markexpr": "-m",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "lf": "--last-failed",
    "splits": "--splits",
    "group": "--group",
    "multirank_grid": "--multirank-grid",
}
_TAKES_PATHS = ("ignore", "ignore_glob")


def describe(config: pytest.Config) -> str:
    words = sorted(_from_root(config, argument) for argument in config.args)
    for name, flag in _OPTIONS.items():
        given = config.getoption(name, None)
        for value in given if isinstance(given, list) else [given] * bool(given):
            text = _from_root(config, value) if name in _TAKES_PATHS else str(value)
            words += [flag] if value is True else [flag, text]
    return shlex.join(words)


def _from_root(config: pytest.Config, argument: str) -> str:
    path, separator, test = argument.partition("::")
    return os.path.relpath(config.invocation_params.dir / path, config.rootpath) + separator + test
