"""The coverage files that the processes of one pytest run left, sorted by case and job."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from harness.coverage.data import Executed
from harness.coverage.measuring.ranks import is_measured, rank_file, rank_files
from harness.coverage.measuring.tracing import Batch, Traced, TraceReader, executed_by
from harness.coverage.parallel.nearest import JobLines
from harness.errors import HarnessError
from harness.gate.evidence import as_text, is_passing_comparison
from harness.gate.protocol import Steps
from harness.gate.target import Target
from harness.results import CaseResult, JobResult, Results


@dataclass(frozen=True)
class Process:
    name: str
    #: Its data and its forked children's; None if that is missing or damaged.
    traced: list[Traced] | None
    #: Both are None for pytest's own processes.
    case: CaseResult | None = None
    job: JobResult | None = None
    #: Only for pytest's own processes.
    steps: Steps | None = None

    @property
    def batches(self) -> list[Batch]:
        return [batch for traced in self.traced or () for batch in traced.batches]


@dataclass(frozen=True)
class Measured:
    target: Target
    results: Results
    processes: Sequence[Process]

    @classmethod
    def read(cls, target: Target, results: Results, output: Path, folder: Path) -> Measured:
        return cls(target, results, list(_processes(results, output, folder)))

    def ran(self) -> dict[str, str]:
        return as_text(self._executed(self.processes))

    def compared(self) -> dict[str, str]:
        passing = (p for p in self.processes if p.case and p.job and is_passing_comparison(p.case, p.job))
        return as_text(self._executed(passing))

    def job_lines(self) -> Iterator[JobLines]:
        files = self.target.parallel_files
        names = {PurePosixPath(path).name for path in files}
        namesakes = frozenset(path for path in self.target.traced_files if PurePosixPath(path).name in names)
        by_case = defaultdict(list)
        for process in self.processes:
            by_case[process.case.id if process.case else None].append(process)
        for case in self.results.cases if files else ():
            own = by_case[case.id]
            baselines = as_text(self._executed((p for p in own if p.job and p.job.kind == "baseline"), files))
            for job in case.own_jobs or case.jobs[:1]:  # A case can fail as early as its baseline.
                ran = self._executed((process for process in own if process.job is job), namesakes)
                counts = dict.fromkeys(sorted(names), 0)
                for path, executed in ran.items():
                    counts[PurePosixPath(path).name] += executed.count()
                lines = as_text({path: ran[path] for path in ran if path in files})
                passed, compared = case.outcome == "passed", is_passing_comparison(case, job)
                yield JobLines(
                    case.id, job.layout, job.world_size, passed, compared, lines, baselines, counts
                )

    def gaps(self) -> dict[str, tuple[str, ...]]:
        gaps: dict[str, tuple[str, ...]] = {}
        for process in self.processes:
            if process.case and process.traced is None:
                gaps[process.case.id] = (*gaps.get(process.case.id, ()), process.name)
        return gaps

    def problems(self) -> Iterator[str]:
        yield from self._other_copies()
        for process in self.processes:
            if not process.case and process.traced is None:
                yield f"the coverage data of {process.name} is missing or damaged: run the gate again"

    def _executed(
        self, processes: Iterable[Process], paths: frozenset[str] | None = None
    ) -> dict[str, Executed]:
        wanted = _by_file(self.target.checkout.root, self.target.traced_files if paths is None else paths)
        executed = executed_by((traced for each in processes for traced in each.traced or ()), wanted)
        return {wanted[file]: executed[file] for file in sorted(executed)}

    def _other_copies(self) -> Iterable[str]:
        """One problem for each place outside the checkout that its code was imported from."""
        homes = {os.path.realpath(home) for home in self.target.homes}
        problems: dict[str, str] = {}
        for process in self.processes:
            who = f"{process.name} in {process.case.id}" if process.case else process.name
            for traced in process.traced or ():
                for name, places in traced.origins.items():
                    # A namespace package lists every folder of its name, and the first one wins.
                    if places and places[0] not in homes:
                        problems.setdefault(
                            places[0],
                            f"{who} imported {name} from {places[0]}, not from the checkout: "
                            "uninstall that copy, or stop putting it ahead on sys.path",
                        )
        return problems.values()


@lru_cache(maxsize=4)
def _by_file(root: Path, paths: frozenset[str]) -> dict[str, str]:
    return {f"{root}/{path}": path for path in paths}


def _processes(results: Results, output: Path, folder: Path) -> Iterator[Process]:
    reader = TraceReader(folder)
    for case in results.cases:
        for job in (job for job in case.jobs if is_measured(job.kind)):
            for rank in range(job.world_size):
                traced = _read(reader, rank_files(rank_file(folder, output / job.folder, rank)))
                # A job that found too few GPUs never started its ranks, and a shared one is another case's.
                if traced is not None or not (case.outcome == "skipped" or job.shared):
                    yield Process(f"rank {rank} of the {job.layout} job", traced, case, job)
    for file in sorted(folder.glob("pytest-*.json")):
        name, steps = f"pytest's process {file.stem.removeprefix('pytest-')}", None
        with suppress(HarnessError, OSError):
            steps = Steps.read(file)
        yield Process(name, _read(reader, [file]), steps=steps)


def _read(reader: TraceReader, files: Iterable[Path]) -> list[Traced] | None:
    try:
        return list(map(reader.read, files))
    except (HarnessError, OSError):
        return None
