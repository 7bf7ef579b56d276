"""Loads the harness, which gives every test the `torchrun` fixture; adds the suite's options."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from multirank import plugin, recipe
from multirank.plugin import options

_TESTS = Path(__file__).parent / "tests"
_LEFT_OUT = pytest.StashKey[int]()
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
        choices=("smoke", "default", "pairs", "full"),
        default="default",
        help="default suits a desk; pairs has every pair of values, for a GPU runner or a night",
    )
    option(
        "--multirank-architectures",
        choices=("families", "all"),
        help="default: all if tests/architectures is named alone, else the families trained most",
    )
    option("--multirank-seed", type=int, default=0, metavar="N", help="the grid's weights and data")
    option(
        "--multirank-explore",
        type=options.count,
        metavar="N",
        help="add N cells, drawn from all valid combinations by --multirank-seed",
    )
    option(
        "--multirank-explore-seed",
        type=int,
        metavar="N",
        help="draw them by this instead, so that other cells come with the same weights and data",
    )


@pytest.hookimpl(tryfirst=True)  # the plugin reads the features
def pytest_configure(config: pytest.Config) -> None:
    for word, meaning in recipe.MARKERS.items():
        config.addinivalue_line("multirank_features", f"{word}: {meaning}")
    # `-m acceptance` brings in the tests that are for that run alone.
    if re.search(r"(?<!not )\bacceptance\b", config.option.markexpr):
        config.option.multirank_gaps = True
        named = [config.invocation_params.dir / argument for argument in config.args]
        if _TESTS / "issues" in named and _TESTS / "acceptance" not in named:
            config.args.insert(0, str(_TESTS / "acceptance"))


@pytest.hookimpl(wrapper=True)  # so that -k and -m have had their say
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    yield
    if left_out := [item for item in items if item.get_closest_marker("left_out")]:
        items[:] = [item for item in items if not item.get_closest_marker("left_out")]
        config.hook.pytest_deselected(items=left_out)
        config.stash[_LEFT_OUT] = getattr(config, "workeroutput", {})["left_out"] = len(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, only the workers collect."""
    if count := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[_LEFT_OUT] = count


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if count := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.line(
            f"The {config.option.multirank_grid} grid left out {count} of this selection's cells. "
            "To run them, add --multirank-grid=pairs."
        )


def pytest_itemcollected(item: pytest.Item) -> None:
    cases = _FOUNDING.get(item.path.name.split("_")[1], ()) if "_" in item.path.name else ()
    if item.name.endswith(tuple(f"[{case}]" for case in cases)):
        item.add_marker("founding")
