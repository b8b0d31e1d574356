"""A case's single card against the same job on the base commit's code, which shows what parity cannot."""

import copy
import filecmp
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from harness.compare.explanation import ParityError
from harness.compare.judge import judge
from harness.compare.tolerances import Tolerance, matches
from harness.errors import HarnessError, JobError
from harness.parity.baseline import SINGLE, run_baseline, run_calibration
from harness.parity.inputs import imported_files
from harness.parity.known_bugs import WorkedAround
from harness.parity.runner import Case, Job
from harness.parity.survey import probe_like
from harness.rank import Rank
from harness.script import Script
from harness.trace.reader import Trace, read_trace

TRAILER = "Multigpu-Accept"


@dataclass(frozen=True)
class BaseCommit:
    commit: str
    #: The checkout, and a folder with its files as they were at the commit.
    checkout: str
    copy: str
    #: Patterns of the test ids whose results are meant to change.
    accepted: tuple[str, ...] = ()

    def counterpart(self, path: str | Path) -> Path:
        """The same place in the copy. What git does not track, such as a virtual environment, stays."""
        real = Path(path).resolve()
        if (
            real.is_relative_to(self.checkout)
            and (there := self.copy / real.relative_to(self.checkout)).exists()
        ):
            return there
        return real


@dataclass(frozen=True)
class _OnBase:
    """Runs a job, and returns the files of the checkout that it imported in place of the base's."""

    job: Job
    base: BaseCommit

    def __call__(self, rank: Rank) -> list[str]:
        self._from_base(self.job)(rank)
        heads = [Path(file) for file in imported_files() if file.startswith(self.base.checkout)]
        # Test files are pickled with the job, so they are always the checkout's.
        tested = (file for file in heads if not file.name.startswith(("test_", "conftest.")))
        return [str(file) for file in tested if not filecmp.cmp(file, self.base.counterpart(file))]

    def _from_base(self, job: Job) -> Job:
        if isinstance(job, WorkedAround):
            return replace(job, job=self._from_base(job.job))
        if isinstance(job, Script):
            script = copy.copy(job)
            script.path = self.base.counterpart(job.path)
            return script
        return job


def check_against_base(
    case: Case,
    test_id: str,
    job: Job,
    head: Trace,
    base: BaseCommit,
    *,
    tolerances: Mapping[str, float | Tolerance] | None,
    timeout: float | None,
) -> None:
    """Raise ParityError if `head`, the job's trace on one card, is not what the base's code gives."""
    name = f"the base commit {base.commit[:7]}"
    on_base = replace(case, import_path=tuple(str(base.counterpart(entry)) for entry in sys.path))
    try:
        expected = run_baseline(on_base, _OnBase(job, base), timeout)
    except JobError as failure:
        case.notices.append(f"not compared with {name}, where its job fails: {failure.summary}")
        return
    if expected.result:
        raise HarnessError(
            f"the job imported {expected.result[0]} from the checkout when it was to run on {name}: "
            "let it find its code through sys.path as the test has it"
        )
    if expected.trace.checksums == head.checksums:
        return

    folder = case.runner.new_folder(f"rerun-{case.name}")
    case.run("rerun", job, SINGLE, folder, probe_like(expected.trace, follow=True), timeout)
    trace, calibration = read_trace(folder), None
    if expected.trace.facts.get("seeded"):
        calibration = run_calibration(on_base, expected, timeout, follow=trace.followed)
    verdict = judge(expected.trace, trace, calibration=calibration, tolerances=tolerances)
    if verdict.passed:
        return
    if any(matches(test_id, pattern) for pattern in base.accepted):
        case.notices.append(f"its single card differs from {name}, and that is accepted")
        return
    verdict = replace(verdict, layout="the single card", baseline_layout=name)
    raise ParityError.of(verdict, f"if that is meant, end a commit message with: {TRAILER}: {test_id}")
