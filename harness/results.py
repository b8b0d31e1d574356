"""What a pytest run found, as plain values, and ``report.json``, which stores them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from harness import stored
from harness.compare.verdict import Verdict

FORMAT, VERSION = "multigpu-report", 1
FILE_NAME = "report.json"

JobKind = Literal["launch", "baseline", "calibration", "layout", "rerun", "base"]
Outcome = Literal["passed", "failed", "error", "skipped", "xfailed"]


@dataclass(frozen=True)
class JobResult:
    """One start of a set of ranks."""

    kind: JobKind
    layout: str
    device: str
    world_size: int
    #: Holds the job's logs and its trace. Relative to the report folder.
    folder: str
    seconds: float = 0.0
    #: A baseline that an earlier test ran, and this one used.
    shared: bool = False
    error: str | None = None
    #: On a job of the kind "layout" that reached its comparison.
    verdict: Verdict | None = None
    #: The end of each log that is not empty, by file name.
    logs: dict[str, str] = field(default_factory=dict)
    #: The overrides, workarounds and stand-in kernels that took effect on any rank.
    changes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CaseResult:
    """One test that has the ``multigpu`` marker or ran a job, or a file of them that was not collected."""

    id: str
    outcome: Outcome
    #: The failure's text, or the reason for a skip or an xfail.
    message: str = ""
    seconds: float = 0.0
    #: Whether a skip was declared in advance: ``gpu_only`` on CPU, or ``multigpu_allowed_skips``.
    declared_skip: bool = False
    #: The id given to `known_bug`. An xfail without one was not pinned to a symptom.
    known_bug: str | None = None
    #: What a passing case has to say, such as that its known bug no longer shows.
    notice: str | None = None
    #: The shell command that runs this test again.
    reproduce: str = ""
    jobs: tuple[JobResult, ...] = ()
    #: Those of all its jobs.
    changes: tuple[str, ...] = ()
    #: Whether the gate took it from an earlier run on the same inputs. Its jobs then have no folder or logs.
    reused: bool = False

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "error")

    @property
    def own_jobs(self) -> tuple[JobResult, ...]:
        """The jobs that the test asked for, without those that served their comparison."""
        return tuple(job for job in self.jobs if job.kind in ("launch", "layout"))


@dataclass(frozen=True)
class Results:
    cases: tuple[CaseResult, ...] = ()
    seed: int = 0
    #: pytest's. Anything but 0 and 1 means that the run stopped early or found no test.
    exit_status: int = 0

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(sorted({job.device for case in self.cases for job in case.jobs}))

    @property
    def undeclared_skips(self) -> tuple[CaseResult, ...]:
        return tuple(case for case in self.cases if case.outcome == "skipped" and not case.declared_skip)


def merge(shards: Iterable[Results]) -> Results:
    """The cases of several runs as one."""
    shards = list(shards)
    cases = tuple(case for shard in shards for case in shard.cases)
    # A shard that was dealt no test exits 5, which says nothing about the others.
    statuses = [shard.exit_status for shard in shards if shard.exit_status != 5]
    return Results(cases, shards[0].seed if shards else 0, max(statuses, default=5))


def write_results(path: Path, results: Results) -> None:
    stored.write(path, results, FORMAT, VERSION)


def read_results(path: Path) -> Results:
    return stored.read(path, Results, FORMAT, VERSION)


def changes_of(jobs: Sequence[JobResult]) -> tuple[str, ...]:
    """Each change once. One that only a baseline had says so."""
    own = dict.fromkeys(change for job in jobs if job.kind in ("launch", "layout") for change in job.changes)
    others = (change for job in jobs if job.kind == "baseline" for change in job.changes if change not in own)
    return (*own, *dict.fromkeys(f"{change}, in the baseline" for change in others))
