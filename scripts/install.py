"""Installs this project with some extras, unless it is there. It leaves the packages under test be.

It runs before anything is installed, so it uses the standard library alone.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UNDER_TEST = ("torch", "torchao", "transformers", "accelerate", "peft", "numpy")
RELEASE_SETS = ROOT / "releases" / "sets.ini"


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def companions(torch: str) -> list[str]:
    """What is missing of the release set of this torch: the newest torchao fails on an old one."""
    minor = ".".join(torch.split(".")[:2])
    for line in RELEASE_SETS.read_text().splitlines():
        if line.startswith(f"install = torch=={minor}."):
            words = line.split()[2:]
            return [word for word in words if version(word.split("=")[0].split("<")[0]) is None]
    return [package for package in (*UNDER_TEST, "setuptools") if version(package) is None]


def install(extras: list[str]) -> None:
    torch = version("torch")
    wanted = companions(torch) if torch else []
    extras = [extra for extra in extras if not (torch and extra == "suite")]
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        command = ["uv", "pip", "install", "--python", sys.executable]
    else:
        if importlib.util.find_spec("pip") is None:
            subprocess.run([sys.executable, "-m", "ensurepip"], check=True)
        command = [sys.executable, "-m", "pip", "install"]
    print("Installing multirank" + ("" if torch else ", with torch: several GB"), file=sys.stderr)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        pins.write("".join(f"{name}=={version(name)}\n" for name in UNDER_TEST if version(name)))
        pins.flush()
        arguments = ["--quiet", "--constraint", pins.name, "--editable", project, "pytest-xdist"]
        if subprocess.run([*command, *arguments, *wanted]).returncode != 0:
            sys.exit(f"Could not install into {sys.prefix}; the cause is above.")


def main(argument: str) -> None:
    if argument == "--has-torch":
        sys.exit(version("torch") is None)
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"multirank needs Python 3.10 or newer, and {sys.executable} is older.")
    state = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + str(ROOT).encode()).hexdigest()
    stamp = Path(sys.prefix, ".multirank-installed")
    done = stamp.read_text().split() if stamp.exists() else []
    extras = argument.split(",")
    if {state, *extras} <= set(done) and version("torch") and version("pytest-multirank"):
        return
    install(extras)
    try:
        stamp.write_text(" ".join({state, *extras, *(done if state in done else ())}))
    except OSError:
        return  # not ours to write to, so the installer will be asked again next time


if __name__ == "__main__":
    main(sys.argv[1])
