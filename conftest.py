"""Loads the harness, which gives every test the `torchrun` fixture; adds the suite's options."""

import re
from pathlib import Path

import pytest

from multirank import plugin

_TESTS = Path(__file__).parent / "tests"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # An installed package has already loaded the plugin through its entry point.
    if not pluginmanager.is_registered(plugin):
        pluginmanager.register(plugin, "multirank")
    option = parser.getgroup("multirank").addoption
    option(
        "--multirank-grid",
        choices=("smoke", "default", "full"),
        default="default",
        help="the size of the grid of combinations",
    )
    option("--multirank-seed", type=int, default=0, metavar="N", help="the grid's weights and data")
    option("--multirank-reduce", default="", metavar="CELL", help="used by `multirank reduce`")


def pytest_configure(config: pytest.Config) -> None:
    """`-m acceptance` brings in the tests that are for that run alone."""
    if re.search(r"(?<!not )\bacceptance\b", config.option.markexpr):
        config.option.multirank_gaps = True
        named = [config.invocation_params.dir / argument for argument in config.args]
        if _TESTS / "issues" in named and _TESTS / "acceptance" not in named:
            config.args.insert(0, str(_TESTS / "acceptance"))
