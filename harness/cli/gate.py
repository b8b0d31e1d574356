"""``multigpu gate``: run the cases with coverage against a checkout, and judge both."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.cli import command_parser
from harness.cli.delivery import add_verdict_options, deliver, split_passed_on
from harness.coverage.parallel.status import ParallelPatch
from harness.coverage.patch.assessment import Criteria
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.reports import open_reports
from harness.errors import HarnessError
from harness.gate.against import base_commits
from harness.gate.decide import decide, decide_cases
from harness.gate.evidence import FILE_NAME as EVIDENCE
from harness.gate.evidence import Evidence, after, read_earlier, read_shards, write_evidence
from harness.gate.gather import gather
from harness.gate.outputs import remove_last_evidence, report_files, write_reports
from harness.gate.plan import plan_runs
from harness.gate.protocol import Shard
from harness.gate.pytest_process import signals_as_errors
from harness.gate.pytest_settings import PytestSettings
from harness.gate.reuse.cache import ResultCache
from harness.gate.snapshot import take_snapshot
from harness.gate.target import Target
from harness.parity.folders import make_report_folder
from harness.report.summary import Summary
from harness.results import Results

_EXAMPLE = """multigpu gate --base origin/develop --source paddlenlp --with-report unit-tests.xml
multigpu gate --base origin/main -- tests/parallel -k tp2 --multigpu-device=cpu"""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    folder = options.output
    found = Results(exit_status=int(pytest.ExitCode.NO_TESTS_COLLECTED))

    def reach() -> Summary:
        nonlocal found
        with signals_as_errors():
            summary, found = _gate(options)
        return summary

    def write_files(summary: Summary) -> None:
        make_report_folder(folder)
        write_reports(folder, summary, found)

    return deliver(
        reach,
        [folder / "verdict.json", options.json],
        [folder / "comment.md", options.markdown],
        also=write_files,
        old_files=[file for file in report_files(folder) if not _is_input(file, options)],
        shard=options.shard and str(options.shard),
    )


def _is_input(file: Path, options: argparse.Namespace) -> bool:
    if file.suffix == ".xml":
        return file.resolve() in (
            each.resolve() for each in (options.base_report, *options.with_report) if each
        )
    return file.name == EVIDENCE and bool(options.failed or options.merge)


def _gate(options: argparse.Namespace) -> tuple[Summary, Results]:
    folder, shard = options.output, options.shard or Shard()
    # The last run's files may be this one's input, so they go only once all input is read.
    try:
        criteria = Criteria.resolve(options.base, options.base_report, options.config, options.source)
        if options.cases_only:
            criteria = criteria.only()
        checkout, patch = criteria.checkout, ParallelPatch.of(criteria)
        target = Target.of(
            checkout, criteria.sources, criteria.fork if options.against_base else None, patch.files
        )
        settings = PytestSettings.read(checkout, criteria.fork, options.pytest_args)
        others = open_reports(options.with_report, checkout, criteria.settings)
        merged = read_shards(options.merge, target.stamp) if options.merge else None
        snapshot = {} if merged else _snapshot(options, checkout, settings)
        earlier = read_earlier(folder, target.stamp, shard, snapshot) if options.failed else None
    finally:
        remove_last_evidence(folder)
    evidence = merged or replace(_run_cases(options, criteria, target, settings, earlier), snapshot=snapshot)
    write_evidence(folder, evidence)
    parallel_target = None if options.cases_only else settings.parallel_target
    try:
        summary = (
            decide_cases(evidence)
            if options.shard
            else decide(patch, parallel_target, target, evidence, others)
        )
    except HarnessError as error:
        summary = replace(decide_cases(evidence), exit_status=2, problems=[str(error)])
    return replace(summary, notes=[*settings.notes, *summary.notes]), evidence.results


def _snapshot(options: argparse.Namespace, checkout: Checkout, settings: PytestSettings) -> dict[str, str]:
    return take_snapshot(checkout, _outputs(options), [*settings.job_options, *options.accept])


def _outputs(options: argparse.Namespace) -> list[Path]:
    files = [options.output, options.json, options.markdown, options.base_report, *options.with_report]
    return list(filter(None, files))


def _run_cases(
    options: argparse.Namespace,
    criteria: Criteria,
    target: Target,
    settings: PytestSettings,
    earlier: Evidence | str | None,
) -> Evidence:
    target.require_our_harness()
    runs, shard = plan_runs(target.checkout, options.pytest_args, settings), options.shard or Shard()
    settled = earlier.settled if isinstance(earlier, Evidence) else set()
    with base_commits(target, options.accept) as bases:
        cache = ResultCache(
            target,
            settings,
            options.pytest_args,
            bases,
            _outputs(options),
            reuse=not (options.no_reuse or options.failed),
        )
        changed = sorted(target.checkout.differing(criteria.fork) & target.traced_files)
        evidence = gather(target, runs, settings, options.output, shard, settled, bases, changed, cache)
    if isinstance(earlier, Evidence):
        return after(earlier, evidence)
    notes = [f"every case ran, as the last attempt is of no use: {earlier}"] if earlier else []
    return replace(evidence, notes=(*evidence.notes, *notes))


def _parse(arguments: list[str]) -> argparse.Namespace:
    own, for_pytest = split_passed_on(arguments)
    plugin = argparse.ArgumentParser("multigpu gate --", add_help=False, allow_abbrev=False)
    plugin.add_argument("--multigpu-report", default=".multigpu")

    parser = command_parser("gate", _EXAMPLE)
    parser.usage = "%(prog)s --base REF [options] [-- pytest arguments]"
    add_verdict_options(parser)
    add = parser.add_argument
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": []}
    add("--with-report", metavar="FILE", help="add the coverage of another test job", **files)
    add(
        "--output",
        type=lambda text: Path(text).expanduser().absolute(),
        default=plugin.parse_known_args(for_pytest)[0].multigpu_report,
        metavar="DIR",
        help="the folder for every report and log (default: .multigpu)",
    )
    add("--cases-only", action="store_true", help="report coverage, but leave all statuses to another job")
    add("--against-base", action="store_true", help="also compare each case's single card with the base's")
    add(
        "--accept",
        action="append",
        default=[],
        metavar="TESTS",
        help="test ids that may differ from the base",
    )
    add("--no-reuse", action="store_true", help="run every case, even if none of its inputs has changed")
    add("--failed", action="store_true", help="keep the passes of the last attempt, if no file has changed")
    add("--shard", type=_shard, metavar="I/N", help="run one part of the cases, to be judged by --merge")
    add("--merge", metavar="DIR", help="run nothing, and judge the shards in these folders", **files)
    options = parser.parse_args(own, argparse.Namespace(pytest_args=for_pytest))
    if options.merge and (options.shard or options.failed or for_pytest):
        parser.error("--merge runs no case: give --shard, --failed and pytest's arguments to the shards")
    if options.accept and not options.against_base:
        parser.error("--accept is for --against-base")
    return options


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,3})/(\d{1,3})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard: write 1/4 to 4/4 for four machines")
    return Shard(int(match[1]), int(match[2]))
