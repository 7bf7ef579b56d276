"""The version is that of the code an import would get, and only a nightly passes for one."""

import datetime
import json
import sys

import pytest

from multirank import cli
from multirank.base import installed

TODAY = f"{datetime.date.today():%Y%m%d}"


def metadata(name, version, record=""):
    return {
        f"site/{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n",
        f"site/{name}-{version}.dist-info/RECORD": record,
    }


def code(folder, name, version=None):
    stated = f"__version__ = {version!r}\n" if version else "__version__ = version(__name__)\n"
    return {f"{folder}/{name}/__init__.py": stated}


TORCH = metadata("torch", "2.7.1") | code("site", "torch", "2.7.1+cu126")
AO = metadata("torchao", "0.11.0", "torchao/__init__.py,,32\n") | code("site", "torchao")
EDITABLE = {
    "site/torchao-0.11.0.dist-info/direct_url.json": json.dumps(
        {"url": "ROOT/tree", "dir_info": {"editable": True}}
    )
}


@pytest.mark.parametrize(
    ("files", "package", "expected"),
    [
        (TORCH, "torch", "2.7.1"),
        (TORCH | code("tree", "torch", "2.9.0a0+git1a2b3c"), "torch", "2.9.0a0+git1a2b3c"),
        (metadata("torch", "2.1.0") | TORCH | metadata("torch", "2.9.0"), "torch", "2.7.1"),
        (metadata("torch", "2.7.1"), "torch", None),
        (metadata("torchao", "0.1", "torchao/gone.py,,9\n") | AO, "torchao", "0.11.0"),
        (AO | metadata("torchao", "0.9", "torchao/__init__.py,,9\n"), "torchao", "0.11.0"),
        (AO | code("tree", "torchao") | {"tree/version.txt": "0.19.0\n"}, "torchao", "0.19.0+git"),
        (AO | code("tree", "torchao"), "torchao", "unknown"),
        (AO | code("tree", "torchao") | EDITABLE, "torchao", "0.11.0"),
        (metadata("named_otherwise", "3.1"), "named-otherwise", "3.1"),
    ],
)
def test_metadata_counts_only_for_its_own_code(tmp_path, monkeypatch, files, package, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.replace("ROOT", tmp_path.as_uri()))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / "tree"), str(tmp_path / "site")])
        patch.delitem(sys.modules, package, raising=False)
        found = installed.version.__wrapped__(package)
    assert found == expected


@pytest.mark.parametrize(
    ("version", "doubt"),
    [
        (f"2.9.0.dev{TODAY}+cu128", ""),
        (f"2.9.0.dev{TODAY}+rocm7.0", ""),
        ("2.9.0a0+git1a2b3c4", ""),
        ("5.28.0.dev0", ""),
        ("2.9.0.dev20200101+cu128", "more than 7 days old"),
        ("2.9.0+rocm7.0.0.git1a2b3c4d", "is a release"),
        ("2.9.0a0+50eac811a6.nv25.9", "a vendor's snapshot"),
        ("2.1.0a0+32f93b1", "a vendor's snapshot"),
        ("2.9.0rc1", "a release candidate"),
        ("my build", "not a PEP 440 version"),
    ],
)
def test_what_passes_for_a_nightly(monkeypatch, capsys, version, doubt):
    monkeypatch.setattr(installed, "version", lambda package: version)
    assert cli.main(["doctor", "--nightly"]) == bool(doubt)
    assert doubt in capsys.readouterr().out


def test_a_version_that_is_not_pep_440_gets_a_sentence(monkeypatch, capsys):
    monkeypatch.setattr(installed, "version", lambda package: "my build")
    assert cli.main(["bisect", "t", "--package=torchao", "--good=1", "--bad=2"]) == 2
    assert "torch has the version 'my build', which is not PEP 440" in capsys.readouterr().err
