"""Applies a verdict to pytest's report of a test, and attaches it there as plain data."""

from __future__ import annotations

import dataclasses
import math
import os
import shlex
from typing import Any

import pytest

from multirank import suite
from multirank.base import chains, installed, output
from multirank.base.failure import Failure
from multirank.bugs import marker, verdicts
from multirank.catalogue import matching
from multirank.launch.driver.launcher import Launcher
from multirank.launch.gpus import placement
from multirank.launch.options import Options
from multirank.oracle.gaps import Measured
from multirank.plugin import collection, subtests
from multirank.plugin.fixture import LAUNCHES
from multirank.results.record import NOT_FINITE, BugResult, Record
from multirank.results.text import CUT

_PROPERTIES = ("multirank_verdict", "multirank_device", "multirank_bug")


def apply(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, launcher: Launcher
) -> None:
    config = item.config
    if _is_skip(report) and config.option.multirank_no_skips:
        report.longrepr = f"--multirank-no-skips: skipped: {skip_reason(report)}"
        report.outcome = "failed"
    if subtests.is_running(item) and not report.failed:
        vars(report)["multirank_says_nothing"] = True  # the test's own report is yet to come
        return
    if not (collection.uses_multirank(item) or LAUNCHES in item.stash):
        return
    if report.passed and report.when != "call":
        return
    launches = item.stash.get(LAUNCHES, [])
    # The last call is the one that failed, if any did.
    last = launches[-1] if launches else None
    device = (last.where if last else placement.usual(launcher.options)).device
    record = dataclasses.replace(
        plain_record(report),
        device=device,
        backend=last.where.backend if last else None,
        launch=last.mode if last else None,
        shared_gpus=any(launch.where.shared for launch in launches),
        reruns=sum(launch.reruns for launch in launches),
        standins=sorted({name for launch in launches for name in launch.standins}),
        gaps=_gaps(last.measured if last else []),
        features=collection.features_of(item),
        drawn=item.get_closest_marker("drawn") is not None,
        rerun=_rerun(item, device, launcher.options),
    )
    record = _judge(item, call, report, record)
    if report.failed:
        record.failure = record.failure or report.longreprtext
        _add_to_failure(report, "rerun this case alone", record.rerun)
    others = without_verdict(item.user_properties)
    item.user_properties[:] = report.user_properties = [*others, *_properties(record)]
    vars(report).update(multirank=dataclasses.asdict(record), multirank_notes=list(launcher.notes))


def _judge(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, record: Record
) -> Record:
    """Sets the report's outcome. Returns the record of the test's worst failure so far, if any."""
    bugs = marker.bugs_of(item)
    failure = Failure.from_exception(call.excinfo.value) if call.excinfo else None
    if failure and record.verdict != "skipped":
        record.signature = signature(failure)
        record.failure = of_report(report.longreprtext, failure)
        record.mismatch_size = _mismatch_size(failure)
    if record.verdict == "new" and call.excinfo and chains.is_of_set_up(call.excinfo.value):
        record.verdict = "error"
        _add_to_failure(report, "verdict", "error: a fixture, a set-up or a teardown broke")
    is_judged = record.verdict in ("passed", "new") and not hasattr(report, "wasxfail")
    if is_judged:
        if report.failed and failure is None:  # a strict xfail passed
            failure = Failure([report.longreprtext], broken=True)
        judgement = verdicts.judge(bugs, failure, installed.version, record.device or "cpu")
    else:
        judgement = verdicts.Judgement(record.verdict, [(bug, record.verdict) for bug in bugs])
    own = subtests.Judged(record, judgement)
    if subtests.is_running(item):
        if report.failed:
            subtests.keep(item, own)
    elif failed := subtests.take(item):
        failed += [own] * report.failed
        judgement = verdicts.worst([each.judgement for each in failed])
        record = next(each.record for each in failed if each.judgement.verdict == judgement.verdict)
        record.duration = own.record.duration
    if is_judged:
        # A subtest's failure has its own report, which says why.
        _enforce(report, own.judgement if report.failed else judgement)
        if own.judgement.verdict == "new" and (hint := matching.for_failure(failure)):
            _add_to_failure(report, "this looks like a known bug", hint)
    record.verdict = judgement.verdict
    record.bugs = [BugResult(bug.id, bug.range, verdict) for bug, verdict in judgement.bugs]
    return record


def plain_record(report: pytest.TestReport | pytest.CollectReport) -> Record:
    """What can be said from pytest's report alone."""
    record = Record(report.nodeid, "passed", duration=round(getattr(report, "duration", 0.0), 3))
    if report.skipped:
        record.verdict, record.skip_reason = "skipped", skip_reason(report)
    elif report.failed:
        is_error = report.when != "call" or report.longreprtext.startswith("--multirank-no-skips")
        record.verdict = "error" if is_error else "new"
        record.failure = of_report(report.longreprtext)
        record.signature = last_line(record.failure)
    return record


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if hasattr(report, "wasxfail"):
        return f"a plain xfail, which accepts any failure: {report.wasxfail}"
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return reason.removeprefix("Skipped: ")


def _is_skip(report: pytest.TestReport) -> bool:
    return report.skipped and not hasattr(report, "wasxfail")


def _gaps(ranks: list[Measured]) -> dict[str, list[float]]:
    if not ranks:
        return {}
    together = Measured(ranks[0].precision, gaps=[gap for rank in ranks for gap in rank.gaps])
    return {
        kind: [float(f"{_finite(size):.3g}") for size in (gap.size, together.tolerance(gap))]
        for kind, gap in sorted(together.nearest().items())
    }


def _finite(size: float) -> float:
    return size if math.isfinite(size) else NOT_FINITE


def _mismatch_size(failure: Failure) -> float:
    """The largest of the findings that are of the first one's kind."""
    findings = failure.mismatch["findings"] if failure.mismatch else []
    sizes = [f["size"] for f in findings if f["kind"] == findings[0]["kind"] and not f["problem"]]
    return max(map(_finite, sizes), default=0.0)


def _enforce(report: pytest.TestReport, judgement: verdicts.Judgement) -> None:
    explanation = judgement.explain()
    if judgement.verdict == "known":
        report.outcome, report.wasxfail = "skipped", explanation
    elif judgement.verdict == "fixed":
        report.outcome, report.longrepr = "failed", explanation
    elif report.failed:
        if crash := getattr(report.longrepr, "reprcrash", None):
            crash.message = f"{judgement.verdict}: {crash.message}"
        _add_to_failure(report, "verdict", explanation)


def _add_to_failure(report: pytest.TestReport, title: str, text: str) -> None:
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section(title, text)
    else:
        report.longrepr = f"{report.longreprtext}\n\n{title}: {text}"


def without_verdict(properties: list[tuple[str, object]]) -> list[tuple[str, object]]:
    return [pair for pair in properties if pair[0] not in _PROPERTIES]


def _properties(record: Record) -> list[tuple[str, Any]]:
    return [
        ("multirank_verdict", record.verdict),
        ("multirank_device", record.device),
        *(("multirank_bug", f"{bug.id} {bug.verdict}") for bug in record.bugs),
    ]


def _rerun(item: pytest.Item, device: str, chosen: Options) -> str:
    config = item.config
    if config.rootpath == suite.PACKAGED:
        words = ["multirank", "run", item.nodeid]
    else:
        path = os.path.relpath(item.path, config.invocation_params.dir)
        words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
    words += ["--multirank-launch=cold", f"--multirank-device={device}"]
    if chosen.nproc != Options.nproc:
        words.append(f"--multirank-nproc={chosen.nproc}")
    if chosen.timeout != Options.timeout:
        words.append(f"--multirank-timeout={chosen.timeout:g}")
    if seed := config.getoption("multirank_seed", 0):
        words.append(f"--multirank-seed={seed}")
    if chosen.share_gpus:
        words.append("--multirank-share-gpus")
    if cluster := chosen.cluster:
        words += [
            f"--multirank-prefix={shlex.join(cluster.prefix)}",
            f"--multirank-nodes={cluster.nodes}",
            f"--multirank-shared-dir={cluster.shared}",
        ]
    return shlex.join(words)


# What a record keeps of a failure's text. A cut is marked, and never takes the cause.

_OF_A_REPORT, _OF_THE_START, _OF_THE_CAUSE = 6000, 300, 240
_TRACEBACK = "Traceback (most recent call last)"


def signature(failure: Failure) -> str:
    """One line, which is enough to tell failures apart and to group them."""
    lines = _lines(failure.errors[0])
    start, cause = " ".join(lines[:2])[:_OF_THE_START], _cause(failure)
    if cause not in start:
        return output.shorten(f"{start}{CUT} {cause}")
    return output.shorten(start if start == " ".join(lines) else start + CUT)


def last_line(report: str) -> str:
    """The signature of a failure of which there is only pytest's report."""
    line = report.strip().rpartition("\n")[2]
    return output.shorten(line if len(line) <= _OF_THE_START else line[:_OF_THE_START] + CUT)


def of_report(report: str, failure: Failure | None = None) -> str:
    kept = output.shorten(report, _OF_A_REPORT)
    if failure is None or len(report) <= _OF_A_REPORT:
        return kept
    return output.shorten(f"{kept}\n\nThe cause: {_cause(failure)}")


def _cause(failure: Failure) -> str:
    """The opening of the innermost exception, which may be pasted into another's message."""
    part = failure.to_explain[0]
    lines = _lines(part.errors[0 if part.mismatch else -1])
    if any(_TRACEBACK in line for line in lines[:2]):
        below = (line for line in lines[1:] if _TRACEBACK not in line)
        lines = [line for line in below if not line.startswith('File "')] or lines
    opening = " ".join(lines[:2])
    # Dynamo lists an operator's arguments first, and says what went wrong after them.
    return opening if len(opening) <= _OF_THE_START else opening[-_OF_THE_CAUSE:]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]
