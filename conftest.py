"""Loads the harness, which gives every test the `torchrun` fixture."""

import pytest

from multirank import plugin


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # An installed package has already loaded the plugin through its entry point.
    if not pluginmanager.is_registered(plugin):
        pluginmanager.register(plugin, "multirank")
