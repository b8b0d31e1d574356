"""A parity check that applies workarounds for upstream bugs, and names the bug when it meets one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from harness.compare.explanation import ParityError
from harness.errors import HarnessError, JobError
from harness.layout import Layout
from harness.parity.runner import Case, Job
from harness.rank import Rank
from harness.results import JobResult
from harness.trace.reader import read_trace
from harness.upstream import BUGS, with_symptom

T = TypeVar("T")

_ARGUMENT = 'workarounds="{}" to parity'

#: Runs the check. It is given a function that adds the workarounds to a job, and whether it is a rerun.
ParityCheck = Callable[[Callable[[Job], Job], bool], T]


@dataclass(frozen=True)
class WorkedAround:
    job: Job
    bugs: tuple[str, ...]
    #: As much of the layout under test as the workarounds need, so that baselines are still shared.
    layout: Layout

    def __call__(self, rank: Rank) -> Any:
        from harness.paddle import work_around

        work_around(rank, *self.bugs, layout=self.layout)
        return self.job(rank)


def with_workarounds(job: Job, bugs: Sequence[str], layout: Layout) -> Job:
    """`layout` is the one under test, also for the baseline's job."""
    needed = Layout(dp=layout.batch_shards if "B23" in bugs else 1, tp=layout.tp if "B21" in bugs else 1)
    return WorkedAround(job, tuple(bugs), needed) if bugs else job


def name_crash(error: JobError, layout: Layout, applied: Sequence[str], how: str = _ARGUMENT) -> None:
    """Add the bugs that the crash fits to its message. `how` is the way to ask for workarounds."""
    _name(error, [name for name in with_symptom(str(error)) if BUGS[name].can_meet(layout)], applied, how)


def check_with_workarounds(
    case: Case, check: ParityCheck[T], layout: Layout, bugs: tuple[str, ...], *, diagnose: bool
) -> T:
    """`diagnose` allows reruns after a failure: to let a workaround step aside, and to name a known bug."""

    def attempt(applied: Sequence[str], *, rerun: bool = True) -> T:
        return check(lambda job: with_workarounds(job, applied, layout), rerun)

    earlier = list(case.jobs)
    try:
        return attempt(bugs, rerun=False)
    except JobError as error:
        name_crash(error, layout, bugs)
        raise
    except ParityError as error:
        failed = list(case.jobs)
        if not diagnose:
            raise
        for name in (name for name in bugs if BUGS[name].overcorrects):
            case.jobs[:] = earlier
            with suppress(HarnessError, ParityError):
                result = attempt([other for other in bugs if other != name])
                case.notices.append(
                    f"it passes only without the workaround for {name}, which it no longer needs"
                )
                return result
        case.jobs[:] = failed
        _name(error, _causes(case, lambda added: attempt([*bugs, *added]), error, layout, bugs), bugs)
        case.jobs[:] = failed
        raise error from None


def _causes(
    case: Case, rerun: Callable[[list[str]], object], error: Exception, layout: Layout, applied: Sequence[str]
) -> list[str]:
    """The bugs without whose workarounds the check fails, and with which it passes. One may hide the next."""

    def failure_with(added: list[str]) -> Exception | None:
        try:
            rerun(added)
        except (HarnessError, ParityError) as failure:
            return failure
        return None

    tried: list[str] = []
    failure: Exception | None = error
    while failure and (
        new := [n for n in _suspects(failure, case.jobs, layout) if n not in (*applied, *tried)]
    ):
        tried += new
        failure = failure_with(tried)
    if failure:
        # A workaround that overcorrects, for a bug that this job does not have, may have spoiled the rest.
        harmless = [name for name in tried if not BUGS[name].overcorrects]
        if harmless in ([], tried) or failure_with(harmless):
            return []
        tried = harmless
    for name in list(tried):
        if (others := [other for other in tried if other != name]) and not failure_with(others):
            tried = others
    return tried


def _suspects(failure: Exception, jobs: Sequence[JobResult], layout: Layout) -> Iterator[str]:
    """The bugs with workarounds that could explain a failure. A job without fleet or a Trainer meets none."""
    judged = next((job for job in reversed(jobs) if job.verdict), None)
    if not judged or "accumulation" not in read_trace(Path(judged.folder)).facts:
        return
    for name, bug in ((name, BUGS[name]) for name in with_symptom(str(failure))):
        if isinstance(failure, ParityError):
            fits = bool(bug.silent_under) and any(
                bug.tensor in check.name for check in failure.verdict.checks
            )
        else:
            fits = not bug.silent_under
        if fits and bug.workaround and bug.can_meet(layout):
            yield name


def _name(error: Exception, names: Sequence[str], applied: Sequence[str], how: str = _ARGUMENT) -> None:
    lines = [f"this is upstream bug {name}: {BUGS[name].title}" for name in names]
    if new := [name for name in names if BUGS[name].workaround and name not in applied]:
        lines.append(f"to get past it, pass {how.format(', '.join([*applied, *new]))}")
    error.args = ("\n  ".join([error.args[0], *lines]), *error.args[1:])
