"""Running pytest against the checkout, and accounting for every case and every process's coverage.

The gate starts one pytest process for each planned run, and waits for it. A temporary folder carries the
gate's configuration to that process, and the selection and coverage files back. It is removed afterwards.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.builtin import cases_folder
from harness.coverage.measuring.ranks import is_measured, rank_file, rank_files
from harness.coverage.measuring.tracing import Traced, executed_by, read_traced
from harness.errors import HarnessError
from harness.gate.evidence import Evidence, add, as_text
from harness.gate.plan import Run
from harness.gate.protocol import FOLDER_VARIABLE, GateConfig, Place, Selection, Shard
from harness.gate.target import Target
from harness.parity.base_commit import BaseCommit
from harness.results import FILE_NAME, Results, read_results

# `-m pytest` would put the working folder ahead of the checkout.
_PYTEST = "import sys; sys.path = list(filter(None, sys.path)); import pytest; sys.exit(pytest.main())"
#: Tests have no use for these, and the ends of their logs are published.
_TOKENS = ("GH_TOKEN", "GITHUB_TOKEN", "CODECOV_TOKEN")


@dataclass(frozen=True)
class _Process:
    name: str
    #: None for pytest's own processes.
    case: str | None
    #: Whether it was a rank of a parallel job that matched its baseline.
    compared: bool
    #: Its data and its forked children's; None if that is missing or damaged.
    traced: list[Traced] | None


def gather(
    target: Target,
    runs: Sequence[Run],
    output: Path,
    shard: Shard,
    settled: Collection[str],
    base: BaseCommit | None,
) -> Evidence:
    parts = []
    for run in runs:
        with tempfile.TemporaryDirectory(prefix="multigpu-gate-") as name:
            folder = Path(name)
            GateConfig(target.scope, run.builtin, str(cases_folder()), shard, tuple(settled), base).write(
                folder
            )
            results = _run_pytest(target, run, output, folder)
            parts.append(_account(target, shard, results, output, folder))
    evidence = add(parts)
    edited = [f"{path} changed while the cases ran: run the gate again" for path in target.edited_since()]
    return replace(evidence, problems=(*evidence.problems, *edited))


def _run_pytest(target: Target, run: Run, output: Path, folder: Path) -> Results:
    environment = {name: value for name, value in os.environ.items() if name not in _TOKENS}
    path = [*map(str, target.import_path), *filter(None, [environment.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(path), FOLDER_VARIABLE: str(folder)}
    report = output / FILE_NAME
    report.unlink(missing_ok=True)
    arguments = ["-p", "harness.gate.pytest_side", *run.arguments, f"--multigpu-report={output}"]
    status = subprocess.call([sys.executable, "-c", _PYTEST, *arguments], cwd=run.folder, env=environment)
    # Its status is the one that counts: a plugin or a crash can come after the report.
    results = read_results(report) if report.exists() else Results()
    return replace(results, exit_status=status if status >= 0 else 128 - status)


def _account(target: Target, shard: Shard, results: Results, output: Path, folder: Path) -> Evidence:
    root, files = target.checkout.root, set(target.files)
    processes, selection = list(_processes(results, output, folder)), Selection.read(folder)

    def ran(some: Iterable[_Process]) -> dict[str, str]:
        executed = executed_by(traced for process in some for traced in process.traced or ())
        inside = {name.removeprefix(f"{root}/"): each for name, each in executed.items()}
        return as_text({path: inside[path] for path in sorted(inside.keys() & files)})

    def relative(place: Place) -> Place:
        path = str(place.path).removeprefix(f"{root}/")
        return Place(path, place.line) if path in target.checkout.files else Place()

    problems = list(_other_copies(target, processes))
    if results.exit_status not in (0, 5) and not (
        results.exit_status == 1 and any(case.failed for case in results.cases)
    ):
        problems.append(f"pytest stopped with exit status {results.exit_status}: see its output")
    gaps: dict[str, tuple[str, ...]] = {}
    for process in (process for process in processes if process.traced is None):
        if process.case:
            gaps[process.case] = (*gaps.get(process.case, ()), process.name)
        else:
            problems.append(f"the coverage data of {process.name} is missing or damaged: run the gate again")
    return Evidence(
        target.stamp,
        (shard,),
        results,
        {id_: relative(place) for id_, place in selection.places.items()},
        selection.elsewhere,
        ran(processes),
        ran(process for process in processes if process.compared),
        gaps,
        tuple(problems),
    )


def _processes(results: Results, output: Path, folder: Path) -> Iterator[_Process]:
    for case in results.cases:
        for job in case.jobs:
            if job.shared or not is_measured(job.kind):
                continue
            matched = case.outcome == "passed" and job.verdict is not None and job.verdict.passed
            for rank in range(job.world_size):
                traced = _read(rank_files(rank_file(folder, output / job.folder, rank)))
                # A job that found too few GPUs never started its ranks.
                if traced is not None or case.outcome != "skipped":
                    name = f"rank {rank} of the {job.layout} job"
                    yield _Process(name, case.id, matched and job.world_size > 1, traced)
    for file in sorted(folder.glob("pytest-*.json")):
        yield _Process(f"pytest's process {file.stem.removeprefix('pytest-')}", None, False, _read([file]))


def _read(files: Iterable[Path]) -> list[Traced] | None:
    try:
        return list(map(read_traced, files))
    except (HarnessError, OSError):
        return None


def _other_copies(target: Target, processes: Iterable[_Process]) -> Iterable[str]:
    """One problem for each place outside the checkout that its code was imported from."""
    homes = {os.path.realpath(home) for home in target.homes}
    problems: dict[str, str] = {}
    for process in processes:
        who = f"{process.name} in {process.case}" if process.case else process.name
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
