"""Measures a rank's coverage into a file of its own, which pytest-cov combines with the others."""

from __future__ import annotations

import os
from typing import Any

from multirank.launch.protocol import Coverage


class Measurer:
    def __init__(self) -> None:
        self._coverage: Any = None

    def start(self, spec: Coverage) -> None:
        import coverage

        here = os.getcwd()
        os.chdir(spec.folder)
        measuring = coverage.Coverage(config_file=spec.config_file or False, data_suffix=True)
        for name, value in spec.options.items():
            measuring.set_option(name, value)
        # A rank need not run everything that is measured.
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        measuring.set_option("run:disable_warnings", quiet)
        measuring.start()
        os.chdir(here)
        self._coverage = measuring

    def save(self) -> None:
        if self._coverage is not None:
            measuring, self._coverage = self._coverage, None
            measuring.stop()
            measuring.save()
