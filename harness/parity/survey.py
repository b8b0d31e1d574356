"""Finding out which of a job's weights are random: those that change with the framework's seed.

A job that seeds every weight itself never asks, and runs once. Any other ends its first run as soon as it has
made its weights. It makes them once more under other seeds, and then runs in full, told which ones changed.
A script is sure to ask. So it starts under the other seeds, and its full run sees for itself what changed.
"""

from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from harness.errors import JobError
from harness.layout import Layout
from harness.parity.runner import Case, Job
from harness.rank import Probe, Rank
from harness.results import JobKind
from harness.script import Script
from harness.trace.reader import Trace, read_trace


@dataclass(frozen=True)
class _Reseeded:
    job: Job

    def __call__(self, rank: Rank) -> None:
        from harness.paddle.stages.reseeding import shift_seeds

        shift_seeds()
        self.job(rank)


def run_surveyed(
    case: Case, kind: JobKind, job: Job, layout: Layout, folder: Path, probe: Probe, timeout: float | None
) -> list[Any]:
    """`Case.run`, for a job that has no baseline to say which weights to seed."""
    if layout == Layout() and _is_script(job) and (digests := _reseeded_digests(case, job, timeout)):
        return case.run(kind, job, layout, folder, replace(probe, reseeded_digests=digests), timeout)
    results = case.run(kind, job, layout, folder, replace(probe, survey=True), timeout)
    first = read_trace(folder)
    if "weight_digests" not in first.facts:
        return results
    case.jobs[-1] = replace(case.jobs[-1], kind="calibration")
    random = _changed(case, job, first, timeout)
    return case.run(kind, job, layout, folder, replace(probe, random_weights=random), timeout)


def find_random_weights(case: Case, job: Job, timeout: float | None) -> frozenset[str]:
    """Survey a job on one card."""
    return _changed(case, job, _survey(case, job, Layout(), timeout), timeout)


def probe_like(baseline: Trace, *, follow: bool) -> Probe:
    """For a run that is to start from the baseline's weights."""
    seeded = baseline.facts.get("seeded_weights")
    return Probe(
        follow=baseline.folder if follow else None,
        random_weights=None if seeded is None else frozenset(seeded),
    )


def _is_script(job: object) -> bool:
    """Every wrapper of a job holds it as `job`."""
    return isinstance(job, Script) or (is_dataclass(job) and _is_script(getattr(job, "job", None)))


def _reseeded_digests(case: Case, job: Job, timeout: float | None) -> dict[str, int] | None:
    """None if the job fails. It then runs under its own seeds, for an error that its user can repeat."""
    try:
        return _survey(case, _Reseeded(job), Layout(), timeout).facts.get("weight_digests")
    except JobError as error:
        if error.summary.startswith("TimeoutError"):  # It would only take as long again.
            raise
        case.jobs.pop()
        return None


def _changed(case: Case, job: Job, first: Trace, timeout: float | None) -> frozenset[str]:
    second = _survey(case, _Reseeded(job), first.layout, timeout)
    return frozenset(name for name, _, _ in _digests(first) ^ _digests(second))


def _survey(case: Case, job: Job, layout: Layout, timeout: float | None) -> Trace:
    folder = case.runner.new_folder(f"survey-{case.name}")
    case.run("calibration", job, layout, folder, Probe(survey=True), timeout)
    return read_trace(folder)


def _digests(trace: Trace) -> set[tuple[str, int, int]]:
    return {
        (name, manifest.rank, digest)
        for manifest in trace.ranks
        for name, digest in manifest.facts.get("weight_digests", {}).items()
    }
