"""What one pytest process of the benchmark is to run. The peers' ranks read it too."""

from __future__ import annotations

import json
import os

VARIABLE = "MULTIRANK_BENCHMARK"

_plan = json.loads(os.environ.get(VARIABLE, '{"ranks": 2, "repeats": {}}'))
RANKS: int = _plan["ranks"]
CASES = [(body, n) for body, repeats in _plan["repeats"].items() for n in range(repeats)]
