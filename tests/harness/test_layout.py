"""Imports point one way."""

import re

import pytest

from multirank import folders


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("launch/driver", r"multirank\.launch\.worker"),
        ("launch/worker", r"multirank\.launch\.driver"),
        ("launch/gpus", r"multirank\.launch\.(driver|worker)"),
        ("results", r"multirank\.launch"),
        (".", r"fixtures|tests"),
    ],
)
def test_a_folder_does_not_import(folder, forbidden):
    statement = re.compile(rf"^ *(from|import) ({forbidden})\b", re.MULTILINE)
    sources = (folders.PACKAGE / folder).rglob("*.py")
    assert [path.name for path in sources if statement.search(path.read_text())] == []
