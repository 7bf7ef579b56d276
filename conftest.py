"""Loads the harness, which gives every test the `torchrun` fixture; adds the suite's options."""

import re
from pathlib import Path

import pytest

from multirank import plugin

_TESTS = Path(__file__).parent / "tests"
# For `-m founding`: of each of these reports, a case that shows its bug, and a control.
_FOUNDING = {
    "torchtune2682": ("tp-float8-compile-aot-nosp", "tp-float8-eager"),
    "ao2586": ("ddp-float8-compile-aot", "ddp-float8-eager"),
    "ao2074": ("fsdp2-eager-adamwfp8-sr-uneven", "fsdp2-eager-adamw-uneven"),
    "ao652": ("fsdp2-compile-aot-uneven", "fsdp2-eager-uneven"),
    "pytorch111317": ("fsdp1-mixed-compile-dynamo", "fsdp1-mixed-eager"),
}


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
    option(
        "--multirank-architectures",
        choices=("families", "all"),
        help="default: all if tests/architectures is named alone, else the families trained most",
    )
    option("--multirank-seed", type=int, default=0, metavar="N", help="the grid's weights and data")
    option("--multirank-preflight", type=Path, metavar="FOLDER", help="for `multirank preflight`")
    option("--multirank-reduce", default="", metavar="CELL", help="used by `multirank reduce`")


def pytest_configure(config: pytest.Config) -> None:
    """`-m acceptance` brings in the tests that are for that run alone."""
    if re.search(r"(?<!not )\bacceptance\b", config.option.markexpr):
        config.option.multirank_gaps = True
        named = [config.invocation_params.dir / argument for argument in config.args]
        if _TESTS / "issues" in named and _TESTS / "acceptance" not in named:
            config.args.insert(0, str(_TESTS / "acceptance"))


def pytest_itemcollected(item: pytest.Item) -> None:
    cases = _FOUNDING.get(item.path.name.split("_")[1], ()) if "_" in item.path.name else ()
    if item.name.endswith(tuple(f"[{case}]" for case in cases)):
        item.add_marker("founding")
