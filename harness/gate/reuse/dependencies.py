"""Which processes of a pytest run each case depends on.

A case depends on its own jobs, and on all that its pytest process did until it ended: a fixture, a cache or
a patch may have carried that over. It also depends on the jobs of an earlier case that prepared a temporary
folder for it, or that left something in a variable of its test module.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.coverage.measuring.inputs import KERNEL
from harness.coverage.measuring.ranks import is_measured
from harness.coverage.measuring.tracing import Batch, observed
from harness.gate.measured import Measured, Process
from harness.gate.protocol import Step, Steps
from harness.parity.inputs import entries
from harness.results import CaseResult


class Doubt(Exception):
    """Why a result may depend on more than is known, so that it must not be reused."""


@dataclass(frozen=True)
class Dependencies:
    #: The batches of each job, those of the test itself, and all others.
    jobs: list[list[Batch]]
    test: Sequence[Batch]
    others: list[Batch]


@dataclass(frozen=True)
class _Ran:
    """A case's place in its pytest process."""

    step: Step
    own: Sequence[Batch]
    before: Sequence[Batch]
    earlier: Sequence[Step]


class Run:
    """What the processes of one pytest run observed."""

    def __init__(self, measured: Measured) -> None:
        self._cases = {case.id: case for case in measured.results.cases}
        self._ranks: dict[str, list[Process]] = defaultdict(list)
        self._ran: dict[str, _Ran] = {}
        #: What xdist's controller did bears on every case.
        self._common: list[Batch] = []
        for process in measured.processes:
            if process.case:
                self._ranks[process.case.id].append(process)
            elif process.steps:
                self._add_pytest_process(process, process.steps)
        everything = {batch for process in measured.processes for batch in process.batches}
        in_pytest = [batch for process in measured.processes if not process.case for batch in process.batches]
        self._bases = {base for each in measured.processes if each.steps for base in each.steps.temporary}
        #: These end with the run, and those that pytest's processes made may be shared by cases.
        self.temporary = observed(everything, "temporary") | self._bases
        self._shared = observed(in_pytest, "temporary")
        self.made, self._written = observed(everything, "made"), observed(everything, "wrote")
        # Whoever opened these was not Python, and may have been a server or a fixture that many cases use.
        opened = {path for ran in self._ran.values() for path in ran.step.opened}
        unexplained = sorted(opened - observed(everything, "read"))
        self._common.append(Batch({}, tuple(f"read {path}" for path in unexplained)))
        self._folders_of = cache(self._shared_folders)
        self._preparers: dict[str, list[tuple[CaseResult, Process]]] = defaultdict(list)
        self._owners = {
            job.folder: case.id for case in self._cases.values() for job in case.jobs if not job.shared
        }
        for case in filter(self._ran.__contains__, self._cases):
            self._add_preparations(self._cases[case])

    def dependencies(self, case: CaseResult) -> Dependencies:
        if case.id not in self._ran:
            raise Doubt("pytest did not run it in the usual way")
        ran, ranks = self._ran[case.id], self._ranks[case.id]
        jobs = [[process for process in ranks if process.job is job] for job in case.jobs]
        if any(
            is_measured(job.kind) and len(own) != job.world_size
            for job, own in zip(case.jobs, jobs, strict=True)
        ):
            raise Doubt("a rank left no record of what it ran")
        if observed((*ran.before, *ran.own), "forked"):
            raise Doubt("pytest's own process forks")
        own = [[batch for process in job for batch in _whole(process)] for job in jobs]
        batches = [*ran.own, *(batch for job in own for batch in job)]
        folders = {folder for batch in batches for folder in self._folders_of(batch, False)}
        lenders = [each for folder in folders for each in self._preparers[folder]]
        lenders += [
            (self._cases[step.case], process)
            for step in ran.earlier
            if step.leaves_state
            for process in self._ranks[step.case]
        ]
        # Native code read files for a job while the case that started that job was running.
        starters = {
            case.id,
            *(lender.id for lender, _ in lenders),
            *(self._owners.get(j.folder) for j in case.jobs),
        }
        steps = [self._ran[id_].step for id_ in starters if id_ in self._ran]
        native = {f"read {path}" for step in steps for path in step.opened}
        native.update(each for step in steps for path in step.named for each in self._named(path))
        others = [*self._common, *ran.before, Batch({}, tuple(sorted(native)))]
        others += [batch for _, process in lenders for batch in _whole(process)]
        return Dependencies(own, ran.own, others)

    def _named(self, path: str) -> Iterator[str]:
        """Native code may read a path that a job names, or the files in it. What Python writes is output."""
        inside = [f"{path}/{name}" for name in entries(path)]
        if inside and self._written.isdisjoint(inside):
            yield f"listed {path}"
        for file in {path, *inside} - self._written:
            if not file.endswith(".py") and not file.startswith(KERNEL):
                yield f"{'read' if os.path.exists(file) else 'absent'} {file}"  # noqa: PTH110 - any text may be here

    def _add_pytest_process(self, process: Process, steps: Steps) -> None:
        batches, start = process.batches, steps.collection.end
        collection = Batch({}, tuple(f"read {path}" for path in steps.collection.opened))
        if not steps.cases:
            self._common += batches
        for number, step in enumerate(steps.cases):
            own, before = batches[start : step.end], (collection, *batches[:start])
            self._ran[step.case], start = _Ran(step, own, before, steps.cases[:number]), step.end

    def _add_preparations(self, case: CaseResult) -> None:
        """Native code writes unseen, so whatever a case launches may fill the folders that it made."""
        made = {folder for batch in self._ran[case.id].own for folder in self._folders_of(batch, True)}
        for process in self._ranks[case.id]:
            written = {folder for batch in process.batches for folder in self._folders_of(batch, True)}
            for folder in written | made if process.job and process.job.kind == "launch" else written:
                self._preparers[folder].append((case, process))

    def _shared_folders(self, batch: Batch, writing: bool) -> set[str]:
        words = ("wrote", "made", "temporary", *(() if writing else ("read", "listed", "present", "code")))
        return set(self._folders_around(observed([batch], *words)))

    def _folders_around(self, paths: Iterable[str]) -> Iterator[str]:
        roots = tuple(self._shared | self._bases)
        for path in (path for path in paths if path.startswith(roots)):
            yield from (root for root in self._shared if Path(path).is_relative_to(root))
            for base in self._bases:
                if found := re.match(rf"{re.escape(base)}/(popen-gw\d+/)?(?!popen-gw\d+$)[^/]+", path):
                    yield found[0]


def _whole(process: Process) -> Sequence[Batch]:
    if process.traced is None:
        raise Doubt("a rank left no record of what it ran")
    if len(observed(process.batches, "forked")) != len(process.traced) - 1:
        raise Doubt("a rank's child process left no record of what it ran")
    return process.batches
