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


def check_with_workarounds(
    case: Case, check: ParityCheck[T], layout: Layout, bugs: tuple[str, ...], *, diagnose: bool
) -> T:
    """`diagnose` allows reruns after a failure: to let a workaround step aside, and to name a known bug."""

    def attempt(applied: Sequence[str], *, rerun: bool = True) -> T:
        needed = Layout(
            dp=layout.batch_shards if "B23" in applied else 1, tp=layout.tp if "B21" in applied else 1
        )
        return check(lambda job: WorkedAround(job, tuple(applied), needed) if applied else job, rerun)

    earlier = list(case.jobs)
    try:
        return attempt(bugs, rerun=False)
    except JobError as error:
        _name(error, [name for name in with_symptom(str(error)) if BUGS[name].can_meet(layout)], bugs)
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
        for suspect in _suspects(error, failed, layout):
            with suppress(HarnessError, ParityError):
                if suspect not in bugs:
                    attempt([*bugs, suspect])
                    _name(error, [suspect], bugs)
                    break
        case.jobs[:] = failed
        raise error from None


def _suspects(error: ParityError, jobs: Sequence[JobResult], layout: Layout) -> Iterator[str]:
    """The silent bugs that could explain a failure. A job without fleet or a Trainer meets none."""
    judged = next((job for job in reversed(jobs) if job.verdict), None)
    if judged and "accumulation" in read_trace(Path(judged.folder)).facts:
        for name, bug in ((name, BUGS[name]) for name in with_symptom(str(error))):
            has_tensor = any(bug.tensor in check.name for check in error.verdict.checks)
            if bug.silent_under and bug.can_meet(layout) and has_tensor:
                yield name


def _name(error: Exception, names: Sequence[str], applied: Sequence[str]) -> None:
    lines = [f"this is upstream bug {name}: {BUGS[name].title}" for name in names]
    if new := [name for name in names if BUGS[name].workaround and name not in applied]:
        lines.append(f'to get past it, pass workarounds="{", ".join([*applied, *new])}" to parity')
    error.args = ("\n  ".join([error.args[0], *lines]), *error.args[1:])
