"""Whether a run on GPU runners really exercised them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from multirank.results.record import Run

_TOO_FEW_GPUS = re.compile(r"needs (\d+) GPUs, and \d+ are visible")


def problems(run: Run, gpus: int, earlier: Sequence[Run]) -> Iterator[str]:
    """`gpus` is what the runner should have. `earlier` runs tell which skips a release explains."""
    if not run.complete:
        yield "the run is incomplete"
    if len(run.setting.gpus) < gpus:
        yield f"it saw {len(run.setting.gpus)} GPUs, and should have {gpus}"
    if all(record.verdict == "skipped" for record in run.records.values()):
        yield "it ran no test"
    of_the_release = {
        (record.id, record.skip_reason)
        for other in earlier
        if _release(other) == _release(run)
        for record in other.records.values()
        if "GPU" not in record.skip_reason and "gloo" not in record.skip_reason
    }
    for record in run.records.values():
        if record.verdict != "skipped":
            if record.device == "cpu":
                yield f"{record.id} ran on cpu"
            continue
        wanted = _TOO_FEW_GPUS.fullmatch(record.skip_reason)
        too_wide = wanted is not None and int(wanted[1]) > gpus
        if not too_wide and (record.id, record.skip_reason) not in of_the_release:
            yield f"{record.id} was skipped: {record.skip_reason}"


def _release(run: Run) -> list[str]:
    versions = run.setting.versions
    return [(versions.get(name) or "").partition("+")[0] for name in ("torch", "torchao")]
