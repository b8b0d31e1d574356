"""The end of a pytest run: its reports folded into results, the files, and the summary."""

import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec
import pytest

from harness.errors import short_path
from harness.parity.folders import make_report_folder
from harness.plugin.options import read_options
from harness.report.html import write_html
from harness.report.terminal import summary, tally
from harness.results import FILE_NAME, CaseResult, JobResult, Outcome, Results, changes_of, write_results

PytestReport = pytest.TestReport | pytest.CollectReport


def write_reports(
    config: pytest.Config, reports: Mapping[str, Sequence[PytestReport]], status: int
) -> Results:
    options = read_options(config)
    cases = [_fold(name, phases, options.allowed_skips) for name, phases in reports.items()]
    if config.pluginmanager.has_plugin("dsession"):
        cases.sort(key=lambda case: case.id)
    results = Results(tuple(cases), options.seed, status)
    make_report_folder(options.report)
    write_results(options.report / FILE_NAME, results)
    write_html(options.report / "report.html", results)
    return results


def print_summary(terminal: pytest.TerminalReporter, results: Results) -> None:
    terminal.section(f"multigpu: {tally(results)}")
    for line in summary(results, shutil.get_terminal_size().columns):
        terminal.line(line)
    terminal.line(f"report: {short_path(read_options(terminal.config).report / 'report.html')}")


def _fold(name: str, phases: Sequence[PytestReport], allowed_skips: Sequence[str]) -> CaseResult:
    details: dict[str, Any] = {}
    for phase in phases:
        details = {**getattr(phase, "multigpu", {}), **details}
    outcome, message = _outcome(phases)
    allowed = details.get("declared_skip") or any(name == p or fnmatchcase(name, p) for p in allowed_skips)
    jobs = msgspec.convert(json.loads(details.get("jobs", "[]")), tuple[JobResult, ...])
    return CaseResult(
        id=name,
        outcome=outcome,
        message=details.get("message", message),
        seconds=sum(getattr(phase, "duration", 0.0) for phase in phases),
        declared_skip=outcome == "skipped" and allowed,
        known_bug=details.get("known_bug"),
        notice=details.get("notice"),
        reproduce=details.get("reproduce", shlex.join(["pytest", name])),
        jobs=jobs,
        changes=changes_of(jobs),
    )


def _outcome(phases: Sequence[PytestReport]) -> tuple[Outcome, str]:
    for phase in phases:
        if phase.failed:
            return "failed" if phase.when == "call" else "error", phase.longreprtext
    for phase in phases:
        if phase.skipped and hasattr(phase, "wasxfail"):
            return "xfailed", phase.wasxfail
        if phase.skipped:
            reason = phase.longrepr[2] if isinstance(phase.longrepr, tuple | list) else phase.longreprtext
            return "skipped", reason.removeprefix("Skipped: ")
    if any(phase.when == "call" for phase in phases):
        return "passed", ""
    return "error", "the run stopped before this test finished"
