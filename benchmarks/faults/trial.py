"""One fault, run through its built-in case and scored."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from benchmarks.comparisons import comparison
from benchmarks.faults.planting import Edit, Planted, PlantingError
from harness import JobError, Layout
from harness.compare.verdict import Verdict
from harness.parity import Case, Runner
from harness.parity.runner import Job
from harness.rank import Probe
from harness.trace.assembly import read_tensor
from harness.trace.reader import read_trace


@dataclass(frozen=True)
class Fault:
    name: str
    case: str
    #: Globs, with ``|`` between them, for the layer or tensor that the failure must point at. See `place`.
    where: str
    edit: Edit
    #: Words that the diagnosis must hold too.
    cause: str = ""
    #: The recorder stops the job before there is a verdict. Its error must match `where` and hold `cause`.
    stops: bool = False

    def is_located_by(self, verdict: Verdict) -> bool:
        named = any(fnmatchcase(place(verdict), pattern) for pattern in self.where.split("|"))
        return is_caught(verdict) and named and self.cause in "\n".join(verdict.diagnosis)


def is_caught(verdict: Verdict) -> bool:
    """By a difference between the runs. A crash never gets a verdict, and noise proves nothing."""
    return verdict.first is not None and not verdict.first.too_noisy


def place(verdict: Verdict) -> str:
    """Where a failure sends its reader: to the layer or the loss, or if it names neither, to `first`."""
    text = "\n".join(verdict.diagnosis)
    if re.search("(look at|first wrong layer:) the loss", text):
        return "the loss"
    if "read different data" in text:
        return "the data"
    if layer := re.search(r"first wrong layer: (.+?) \(", text):
        return layer[1]
    return verdict.first.name if verdict.first else "nowhere"


def judged(runner: Runner, fault: Fault) -> Verdict:
    """The baseline gets the edit too, so code that one card shares is wrong on both sides."""
    asked = comparison(fault.case)
    faulty = replace(asked, job=Planted(asked.job, fault.edit), baseline=Planted(asked.baseline, fault.edit))
    return faulty.verdict(runner, localise=True)


def stopping_error(runner: Runner, fault: Fault) -> str:
    """The first line of the error with which a fault stops its case, or nothing if it does not."""
    try:
        judged(runner, fault)
    except JobError as error:
        return str(error).partition("\n")[0]
    return ""


def final_loss(runner: Runner, case: str, edit: Edit | None = None) -> float:
    """The last loss of a case's layout, in a run that applies its own gradients."""
    asked, folder = comparison(case), runner.new_folder("final-loss")
    job: Job = Planted(asked.job, edit) if edit else asked.job
    reached = Case(runner, case).run("launch", job, Layout.parse(asked.layout), folder, Probe(), None)
    # What only a resumed run reaches is not reached in this unbroken one.
    if edit and not any(reached) and "resume_under" not in asked.options:
        raise PlantingError(f"{case} never runs {edit.anchor!r} in {edit.function}")
    trace = read_trace(folder)
    return read_tensor(trace, ("loss", max(trace.steps))).item()
