"""A night's run in the terms of PyTorch's cross-repository CI relay."""

from __future__ import annotations

import json
import re

from multirank.results.record import Run


def outputs(run: Run, is_accepted: bool) -> str:
    """Lines for GITHUB_OUTPUT. A known bug is neither a pass nor news, so it counts as skipped."""
    records = run.records.values()
    failed = sum(record.has_failed for record in records)
    passed = sum(record.verdict in ("passed", "unconfirmed") for record in records)
    counts = {"passed": passed, "failed": failed, "skipped": len(records) - passed - failed}
    commit = run.setting.torch_commit or ""
    found = {
        "conclusion": "success" if is_accepted else "failure",
        "torch-commit": commit if re.fullmatch("[0-9a-f]{40}", commit) else "",
        **counts,
        "test-results": json.dumps(counts),
    }
    return "".join(f"{name}={value}\n" for name, value in found.items())
