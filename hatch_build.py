"""Writes the commit into a wheel or a source archive, whose results then name it."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_STAMP = "multirank/commit.txt"


class Stamp(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable" or not (Path(self.root, ".git").exists() and shutil.which("git")):
            return
        found = self._git("log", "-1", "--no-show-signature", "--format=%H %cs")
        if found:
            edited = self._git("status", "--porcelain", "--untracked-files=no", "--", "*.py")
            stamp = Path(self._folder.name, "commit.txt")
            stamp.write_text(found.replace(" ", "+edited ") if edited else found)
            home = "src/" * (self.target_name == "sdist")
            build_data["force_include"][str(stamp)] = f"{home}{_STAMP}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()

    def _git(self, *words: str) -> str:
        done = subprocess.run(["git", *words], cwd=self.root, capture_output=True, text=True)
        return done.stdout
