"""A check from start to end: the runs that it takes, and what they come to."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from multirank.check import drift, failures, files, findings, resumed, scale
from multirank.check.checked import Checked, Seen, files_note
from multirank.check.choices import Choices
from multirank.check.follower import Follower
from multirank.check.journal import Compared, Orders, Stepped
from multirank.launch.driver.call import Request
from multirank.launch.driver.launcher import Launched
from multirank.launch.options import Options
from multirank.launch.protocol import Scratch, Task, Watch
from multirank.oracle.gaps import Gap
from multirank.oracle.mismatch import NotChecked

_SHARED = "NCCL: the ranks shared GPUs, and their collectives went through host memory"
_NO_CUDA = "CUDA's kernels, streams and memory, and NCCL: CPU ranks stood in for GPUs"


@dataclass
class _Run:
    follower: Follower
    launched: Launched
    error: BaseException | None


@dataclass
class Check:
    send: Callable[[Request], Launched]
    options: Options
    task: Task
    payload: bytes
    choices: Choices
    report: Callable[[str], None] = lambda text: None
    printed: list[tuple[int, str, str]] = dataclasses.field(default_factory=list)
    """By the ranks of the run that the answer is about."""
    files: str = ""

    def run(self) -> Checked:
        """Raises `Mismatch`, `NotChecked`, or the run's own error."""
        __tracebackhide__ = True
        choices = self.choices
        with contextlib.ExitStack() as stack:
            self._handover = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            scratch = self._scratch(stack, is_kept=True)
            saved = self._scratch(stack) if choices.resume else None
            orders = Orders(choices.steps, resume="from" * choices.resume)
            main = self._launch(orders, choices.nproc, scratch, self.task, saved)
            self.printed, seen = main.launched.outcome.printed, main.follower.seen
            seen[0].gaps += self._gaps_between_ranks(main)
            error: BaseException | None
            error = self._ask_witness(main, stack) if any(rank.weighed for rank in seen) else None
            if saved and not main.error:
                try:
                    error = self._resume(main, saved) or error
                except NotChecked as refusal:
                    error = refusal
        is_later = all(drift.entries(own, Compared) for own in main.follower.journals)
        if is_later and isinstance(main.error, NotChecked) and not choices.resume:
            seen[0].not_compared.add(f"later steps: {_headline(main.error)}")
            return self._conclude(main, error)
        return self._conclude(main, main.error or error)

    def _scratch(self, stack: contextlib.ExitStack, is_kept: bool = False) -> Scratch | None:
        if self.choices.write_in_place:
            return None
        scratch = files.new_scratch(self.options.cluster.shared if self.options.cluster else None)
        if is_kept:
            stack.callback(lambda: setattr(self, "files", files.keep_what_is_new(scratch)))
        else:
            stack.callback(files.remove, Path(scratch.path))
        return scratch

    def _launch(
        self,
        orders: Orders,
        nproc: int,
        scratch: Scratch | None,
        task: Task,
        saved: Scratch | None = None,
    ) -> _Run:
        __tracebackhide__ = True
        choices = self.choices
        stands_in = bool(task.script) and not choices.plain_cpu
        orders.gpus_to_show = stands_in * (orders.gpus_to_show or nproc)
        seconds = 0 if orders.resume == "again" else choices.watch
        follower = Follower(orders, nproc, seconds, self._handover, self.report)
        if scratch and saved:
            follower.on_checkpoint = lambda: files.copy(scratch, saved)
        task = msgspec.structs.replace(
            task, watch=Watch("multirank.check.ranks.run:watched", scratch)
        )
        launched = self.send(Request(nproc, choices.timeout, task, self.payload, follower=follower))
        error = launched.outcome.error and failures.explained(
            launched.outcome.error,
            launched.where,
            is_confined=bool(scratch and files.is_confined(scratch)),
            stood_in=stands_in,
        )
        return _Run(follower, launched, error)

    def _gaps_between_ranks(self, run: _Run) -> Iterator[Gap]:
        journals, seen = run.follower.journals, run.follower.seen
        if hang := run.follower.collectives.hang(is_over=True):
            run.error = None  # the crash, or the wait, that it leads to
            yield hang
        yield from drift.steps(journals)
        yield from drift.samples(journals, seen[0].data_ranks)
        yield from drift.saves(journals)
        there = {name.upper() for rank in seen for name in rank.wrappers}
        there |= {"FSDP"} if there & {"FSDP1", "FSDP2", "HSDP"} else set()
        there |= {"FSDP2"} if "HSDP" in there else set()
        asked = {*self.choices.expect, *(name for rank in seen for name in rank.asked_for)}
        for name in sorted(asked) if any(rank.steps for rank in seen) else ():
            if name.upper() not in there:
                ran = ", ".join(sorted({n for rank in seen for n in rank.wrappers})) or "no wrapper"
                text = f"{name} was asked for, and the job ran under {ran}."
                reason = "a library has fallen back on another wrapper, or the option had no effect"
                yield Gap(0, "wrapper", name, math.inf, allowed=0, text=text, reason=reason)

    def _ask_witness(self, run: _Run, stack: contextlib.ExitStack) -> NotChecked | None:
        """Returns why the answer cannot be a match, if it could not be asked."""
        __tracebackhide__ = True
        seen = run.follower.seen
        place = max(range(len(seen)), key=lambda r: any(any(w.terms) for w in seen[r].weighed))
        own, steps = seen[place], seen[place].weighed
        copies = len(own.data_ranks)
        edited = [step.edited_at for step in steps if step.edited_at is not None]
        if len(seen) == 1 or (copies == 1 and not edited):
            return None
        nproc = 1 if copies == 1 else len(seen) // copies
        if nproc > 1:
            self._handover = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.report(f"running it on {nproc} rank{'s' * (nproc > 1)}, to compare")
        orders = Orders(min(self.choices.steps, own.steps), is_witness=True)
        witness = self._launch(orders, nproc, self._scratch(stack), self.task)
        if orders.gpus_to_show and not any(rank.weighed for rank in witness.follower.seen):
            orders.gpus_to_show = len(seen)  # for a script that insists on a machine with several
            witness = self._launch(orders, nproc, self._scratch(stack), self.task)
        alone = max(witness.follower.seen, key=lambda s: any(any(w.terms) for w in s.weighed))
        if alone.weighed and not (edited and nproc > 1):
            verdict = scale.judge(steps, alone.weighed) if copies > 1 else scale.Verdict()
            own.gaps += (*verdict.gaps, *alone.gaps)
            own.not_compared |= verdict.not_compared | alone.not_compared
            own.notes |= _rates(steps[0], alone.weighed[0], own)
            return None
        sums = [*filter(None, (step.as_a_plain_sum() for step in steps))]
        if copies > 1 and len(sums) == len(steps):
            own.gaps += scale.judge(steps, sums).gaps
            return None
        why = _headline(witness.error or "it took no step there")
        why = f"the script does not run on one rank ({why})"
        if copies == 1 or all(step.is_plain_mean() for step in steps):
            what = (
                f"how it changes gradients at {edited[0]}" if edited else "the loss's lesser terms"
            )
            own.not_compared.add(f"{what}: {why}")
            return None
        return NotChecked(
            "its gradient is no plain mean over all the data, and what one process would have is "
            f"not known, as {why}. Let it take the number of ranks from torchrun"
        )

    def _resume(self, main: _Run, saved: Scratch) -> BaseException | None:
        __tracebackhide__ = True
        choices, task, own = self.choices, self.task, main.follower.seen[0]
        first = resumed.checkpoint(main.follower.journals, main.follower.has_ended)
        if task.script:
            argv = [*task.script.argv, *choices.resume_args]
            task = msgspec.structs.replace(
                task, script=msgspec.structs.replace(task.script, argv=argv)
            )
        self.report(f"starting it again from the checkpoint of step {first.step}")
        nproc = choices.resume_nproc or choices.nproc
        again = self._launch(Orders(choices.steps, resume="again"), nproc, saved, task)
        if hang := again.follower.collectives.hang(is_over=True):
            own.gaps.append(dataclasses.replace(hang, text=f"once resumed, {hang.text}"))
            return None
        if again.error:
            self.printed = again.launched.outcome.printed
            again.error.args = (f"once resumed, {again.error}",)
            return again.error
        own.gaps += resumed.compare(main.follower.journals, again.follower.journals, first)
        own.notes.add(f"resumed from the checkpoint of step {first.step}, on {nproc} ranks")
        if nproc != choices.nproc:
            own.not_compared.add("the data and the random state, after resuming on other ranks")
        return None

    def _conclude(self, run: _Run, error: BaseException | None) -> Checked:
        __tracebackhide__ = True
        seen, journals, wanted = run.follower.seen, run.follower.journals, self.choices.steps
        found, waived = findings.collect(seen, self.choices.allow)
        watched = min(
            max((s.number for s in drift.entries(j, Stepped)), default=0) for j in journals
        )
        if found:
            after = [f"Steps compared in full: {seen[0].steps}. Steps watched: {watched}."]
            after += [f"The check ended early: {_headline(error)}"] * bool(error)
            raise findings.mismatch(
                found, seen, after + [files_note(self.files)] * bool(self.files)
            )
        if error:
            raise error
        if "collectives" in waived or not all(rank.steps for rank in seen):
            raise NotChecked(
                "no optimizer step was taken by all ranks after a backward pass. Steps are seen "
                "where they are taken by a torch.optim.Optimizer"
            )
        checked = Checked.of(seen)
        if checked.hidden and all(row.kind != "gradient" for row in checked.compared):
            raise NotChecked(
                "every gradient is too noisy to compare. Take more steps, or more tokens"
            )
        has_ended = run.follower.has_ended
        how = "the run ended" if has_ended else "it was stopped"
        missed = [f"steps after {watched}: {how} there"] * (not has_ended or watched < wanted)
        missed += [_SHARED] * (run.launched.where.backend == "staged" and checked.device != "cpu")
        missed += [_NO_CUDA] * ("CUDA" in checked.standins)
        return dataclasses.replace(
            checked,
            not_compared=[*missed, *checked.not_compared],
            notes=[*checked.notes, *(f"found, and allowed: {name}" for name in waived)],
            watched=watched,
            files=self.files,
        )


def _headline(error: object) -> str:
    return str(error).partition("\n")[0]


def _rates(ranks: scale.Weighed, alone: scale.Weighed, seen: Seen) -> set[str]:
    mine, theirs = max(ranks.rates, default=0), max(alone.rates, default=0)
    if not theirs or scale.power_of(mine / theirs, len(ranks.terms)) in (None, 1):
        return set()
    return {
        f"the learning rate is {mine / theirs:.3g} times that on one rank, at {seen.optimizer_line}"
    }
