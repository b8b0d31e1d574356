"""From the evidence to one verdict on the cases and the coverage."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

from harness.coverage.data import Executed
from harness.coverage.parallel.status import ParallelPatch, parallel_status
from harness.coverage.patch.assessment import CoverageVerdict, judge
from harness.coverage.patch.lines import FileCoverage
from harness.coverage.patch.reports import LazyReport
from harness.coverage.patch.source import analyse
from harness.gate.evidence import Evidence, as_executed, is_passing_comparison, is_skip, is_undeclared_skip
from harness.gate.protocol import Place
from harness.gate.reuse.analyses import analyse_changed
from harness.gate.target import Target
from harness.report.summary import CaseLabel, CaseSummary, Summary
from harness.results import CaseResult


def decide_cases(evidence: Evidence) -> Summary:
    """The verdict on the cases alone, which is all that one shard can give."""
    results = evidence.results.cases
    problems, notes = list(evidence.problems), list(evidence.notes)
    failed = any(case.failed for case in results)
    problems.extend(_undeclared_skip(case) for case in results if is_undeclared_skip(case))
    if unrun := sorted(evidence.selected.keys() - {case.id for case in results}):
        # After a failure, as with -x, the verdict is known without them.
        (notes if failed else problems).append(
            f"{len(unrun)} of the {len(evidence.selected)} selected cases never ran; the first is {unrun[0]}"
        )
    for case in (case for case in results if case.id in evidence.gaps):
        gap = f"{case.id}: the coverage data of {', '.join(evidence.gaps[case.id])} is missing or damaged"
        # A crash is why such a case failed, and it was expected of a known bug.
        if case.outcome == "passed":
            problems.append(f"{gap}: run it again, or deselect it if it kills a rank on purpose")
        else:
            notes.append(gap)
    cases = [_case(case, evidence.selected.get(case.id, Place())) for case in results]
    return Summary(2 if problems else int(failed), problems, cases=cases, notes=notes)


def decide(
    patch: ParallelPatch,
    parallel_target: Decimal | None,
    target: Target,
    evidence: Evidence,
    others: Sequence[LazyReport],
) -> Summary:
    """With a `parallel_target` of None, the changed parallel statements are listed but not judged."""
    summary = decide_cases(evidence)
    nothing = Executed(arcs=frozenset() if target.stamp.branch else None)
    ran = as_executed(evidence.ran)

    def read(wanted: Container[str]) -> dict[str, FileCoverage]:
        return analyse_changed(
            target.checkout, {p: nothing | ran.get(p, nothing) for p in target.files if p in wanted}
        )

    ours = LazyReport("the cases' coverage", frozenset(target.files), read, {})
    verdict = judge(patch.criteria, [ours, *others])
    compared = {path: Executed.decode(evidence.compared.get(path, "")).numbers() for path in patch.files}
    findings = patch.findings(compared, evidence.jobs, evidence.results.devices)
    if parallel_target is not None:
        verdict = replace(verdict, statuses=[parallel_status(findings, parallel_target), *verdict.statuses])
    problems = [*summary.problems, *_nothing_checked(evidence), *verdict.problems]
    return replace(
        summary,
        exit_status=2 if problems else max(summary.exit_status, verdict.exit_status),
        problems=problems,
        coverage=verdict,
        uncompared=_uncompared(verdict, target, evidence),
        parallel=findings,
        notes=[*summary.notes, *patch.notes],
    )


def _undeclared_skip(case: CaseResult) -> str:
    allow = "or list it in the base branch's multigpu_allowed_skips"
    if case.outcome == "xfailed":
        return (
            f"{case.id} is a plain xfail ({case.message}), which hides any failure: "
            f"mend it, pin its symptom with harness.known_bug, {allow}"
        )
    return f"{case.id} was skipped ({case.message}), so it checked nothing: make it run, {allow}"


def _nothing_checked(evidence: Evidence) -> Iterator[str]:
    cases = evidence.results.cases
    if all(map(is_skip, cases)):
        yield "no case ran, so nothing was checked: look at the paths and at -k, -m and the skips"
    # After a failure the verdict is known without a passing comparison.
    elif not any(case.failed or any(is_passing_comparison(case, job) for job in case.jobs) for case in cases):
        yield (
            "no comparison of several ranks passed, so no parallel code was checked: "
            'select or write a case that calls `parity` with a layout such as "tp2"'
        )
    jobs = (job for case in evidence.results.cases for job in case.jobs)
    if evidence.stamp.against and not any(job.kind == "base" and not job.error for job in jobs):
        yield "no case ran on the base commit, so --against-base checked nothing: see the cases' notices"


def _uncompared(verdict: CoverageVerdict, target: Target, evidence: Evidence) -> dict[str, frozenset[int]]:
    paths = sorted(verdict.patch.keys() & set(target.files))
    compared = as_executed({path: evidence.compared.get(path, "") for path in paths})
    files = analyse(target.checkout.root, compared)
    return {
        path: lines for path, file in files.items() if (lines := verdict.patch[path].statements - file.ran)
    }


def _case(case: CaseResult, place: Place) -> CaseSummary:
    devices = tuple(sorted({job.device for job in case.jobs}))
    message = case.notice or re.sub(r"^harness\.[\w.]+Error: ", "", case.message)
    if case.outcome == "xfailed" and case.known_bug:
        message = f"{case.known_bug}: {message}"
    return CaseSummary(
        case.id, _outcome(case), message, place.path, place.line, devices, case.changes, case.reused
    )


def _outcome(case: CaseResult) -> CaseLabel:
    if case.failed:
        return "failed"
    if is_undeclared_skip(case):
        return "skipped"
    if case.outcome == "passed":
        return "notice" if case.notice else "passed"
    return "declared skip" if is_skip(case) else "known bug"
