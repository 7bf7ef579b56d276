"""Whether a run on GPU runners really exercised them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from multirank.results.record import Record, Run

NO_FLOAT8 = "this device has no float8"
"""How a skip for that cause begins."""


def problems(run: Run, gpus: int, earlier: Sequence[Run]) -> Iterator[str]:
    """`gpus` is what the runner should have. `earlier` runs tell which skips a release explains."""
    if not run.complete:
        yield "the run is incomplete"
    if len(run.setting.gpus) < gpus:
        yield f"it saw {len(run.setting.gpus)} GPUs, and should have {gpus}"
    if all(record.verdict in ("skipped", "error") for record in run.records.values()):
        yield "it ran no test"
    of_the_release = {
        (record.id, record.skip_reason)
        for other in earlier
        if _release(other) == _release(run)
        for record in other.records.values()
        if "GPU" not in record.skip_reason and "gloo" not in record.skip_reason
    }
    for record in run.records.values():
        if record.verdict == "error" and record.device is None:
            yield f"{record.id or 'the run'} could not be collected: {record.signature}"
        elif record.verdict != "skipped":
            if record.device not in ("cuda", None):
                yield f"{record.id} ran on {record.device}"
        elif (record.id, record.skip_reason) not in of_the_release and not _is_of_the_gpu(record):
            yield f"{record.id} was skipped: {record.skip_reason}"


def _is_of_the_gpu(record: Record) -> bool:
    """No software can give a GPU a number format that it was built without."""
    return record.device == "cuda" and record.skip_reason.startswith(NO_FLOAT8)


def _release(run: Run) -> list[str]:
    versions = run.setting.versions
    return [(versions.get(name) or "").partition("+")[0] for name in ("torch", "torchao")]
