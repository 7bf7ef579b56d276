"""Loads the harness, which gives every test the `torchrun` fixture; adds the grid's options."""

import pytest

from multirank import plugin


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
