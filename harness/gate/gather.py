"""Running pytest against the checkout, and accounting for every case and every process's coverage.

The gate starts one pytest process for each planned run, and waits for it. A temporary folder carries the
gate's configuration to that process, and the selection and coverage files back. It is removed afterwards.
"""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.builtin import cases_folder
from harness.compare.tolerances import matches
from harness.gate.evidence import Evidence, add
from harness.gate.measured import Measured
from harness.gate.plan import Run
from harness.gate.protocol import FOLDER_VARIABLE, GateConfig, Offer, Place, Selection, Shard
from harness.gate.pytest_process import run_pytest
from harness.gate.pytest_settings import PytestSettings
from harness.gate.reuse.cache import ResultCache
from harness.gate.target import Target
from harness.parity.base_commit import BaseCommit
from harness.parity.folders import run_folders
from harness.results import FILE_NAME, CaseResult, Results, read_results


def gather(
    target: Target,
    runs: Sequence[Run],
    settings: PytestSettings,
    output: Path,
    shard: Shard,
    settled: Collection[str],
    bases: tuple[BaseCommit, ...],
    changed: Collection[str] = (),
    cache: ResultCache | None = None,
) -> Evidence:
    # With no file that holds a case there is no run, and pytest's status for that is 5.
    parts, deselected = [] if runs else [Evidence(target.stamp, (shard,), Results(exit_status=5))], 0
    for run in runs:
        with tempfile.TemporaryDirectory(prefix="multigpu-gate-") as name:
            folder = Path(name)
            GateConfig(
                target.scope,
                run.own,
                str(cases_folder()),
                shard,
                tuple(settled),
                tuple(settings.deselected),
                bases,
                str(target.checkout.root),
                tuple(changed),
                cache.offer() if cache else Offer(),
                cache.data_places if cache else (),
            ).write(folder)
            results, selection = _run(target, run, output, folder), Selection.read(folder)
            results = _with_skips(results, selection, settings.allowed_skips)
            measured = Measured.read(target, results, output, folder)
            problems = (*measured.problems(), *_pytest_problems(results, selection))
            if cache:
                own = [folder, *run_folders(output.resolve()), *(Path(base.copy) for base in bases)]
                cache.update(measured, selection.loaded, own, sound=not problems)
                measured = cache.with_reused(measured, selection.reused)
            parts.append(_account(shard, selection, measured, problems))
            deselected += selection.deselected
    evidence = add(parts)
    edited = [f"{path} changed while the cases ran: run the gate again" for path in target.edited_since()]
    notes = [f"the command line deselected {deselected} of the cases"] if deselected else []
    notes += [
        f"{pattern} was accepted in commit {base.commit[:7]}, and is compared with that commit"
        for base in bases[1:]
        for pattern in base.accepted
    ]
    notes += cache.notes() if cache else ()
    return replace(evidence, problems=(*evidence.problems, *edited), notes=tuple(notes))


def _run(target: Target, run: Run, output: Path, folder: Path) -> Results:
    arguments = ["-p", "harness.gate.pytest_side", *run.arguments, f"--multigpu-report={output}"]
    status = run_pytest(arguments, run.folder, target.import_path, {FOLDER_VARIABLE: str(folder)})
    report = output / FILE_NAME
    results = read_results(report) if report.exists() else Results()
    # These describe one run of several, and must not be taken for the gate's if it is killed.
    for file in (report, output / "report.html"):
        file.unlink(missing_ok=True)
    # The process's status is the one that counts: a plugin or a crash can come after the report.
    return replace(results, exit_status=status)


def _with_skips(results: Results, selection: Selection, allowed: Sequence[str]) -> Results:
    """Add the files that were skipped whole, and declare the skips that the base allows."""
    known = {case.id for case in results.cases}
    files = [
        CaseResult(id_, "skipped", reason) for id_, reason in selection.skipped.items() if id_ not in known
    ]

    def declared(case: CaseResult) -> CaseResult:
        skipped = case.outcome in ("skipped", "xfailed") and not case.known_bug
        is_allowed = skipped and any(matches(case.id, pattern) for pattern in allowed)
        return replace(case, declared_skip=True) if is_allowed else case

    return replace(results, cases=tuple(map(declared, (*results.cases, *files))))


def _account(shard: Shard, selection: Selection, measured: Measured, problems: tuple[str, ...]) -> Evidence:
    target = measured.target

    def relative(place: Place) -> Place:
        path = str(place.path).removeprefix(f"{target.checkout.root}/")
        return Place(path, place.line) if path in target.checkout.files else Place()

    return Evidence(
        target.stamp,
        (shard,),
        measured.results,
        {id_: relative(place) for id_, place in selection.places.items()},
        selection.elsewhere,
        measured.ran(),
        measured.compared(),
        measured.gaps(),
        problems,
        jobs=tuple(measured.job_lines()),
    )


def _pytest_problems(results: Results, selection: Selection) -> Iterator[str]:
    for name, error in selection.broken.items():
        yield f"{name} does not import ({error}), and cases may need it: mend it, or install what it imports"
    explained = results.exit_status == 1 and any(case.failed for case in results.cases)
    if results.exit_status not in (0, 5) and not explained and not selection.broken:
        yield f"pytest stopped with exit status {results.exit_status}: see its output"
