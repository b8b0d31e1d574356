"""``multigpu gate``: run the cases with coverage against a checkout, and judge both."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.cli import command_parser
from harness.cli.delivery import add_verdict_options, deliver, split_passed_on
from harness.coverage.patch.assessment import Criteria
from harness.coverage.patch.reports import open_reports
from harness.gate.against import base_commit
from harness.gate.decide import decide, decide_cases
from harness.gate.evidence import Evidence, after, read_earlier, read_shards, write_evidence
from harness.gate.gather import gather
from harness.gate.outputs import forget_last_run, write_reports
from harness.gate.plan import plan_runs
from harness.gate.protocol import Shard
from harness.gate.target import Target
from harness.parity.folders import make_report_folder
from harness.report.summary import Summary
from harness.results import Results

_EXAMPLE = """multigpu gate --base origin/develop --source paddlenlp --with-report unit-tests.xml
multigpu gate --base origin/main -- tests/parallel -k tp2 --multigpu-device=cpu"""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    folder = options.output
    make_report_folder(folder)
    found = Results(exit_status=int(pytest.ExitCode.NO_TESTS_COLLECTED))

    def reach() -> Summary:
        nonlocal found
        # The last run's files may be this one's input, so they go only once all input is read.
        try:
            criteria = Criteria.resolve(options.base, options.base_report, options.config, options.source)
            if options.cases_only:
                criteria = criteria.only()
            target = Target.of(
                criteria.checkout, criteria.sources, criteria.fork if options.against_base else None
            )
            others = open_reports(options.with_report, criteria.checkout, criteria.settings)
            merged = read_shards(options.merge, target.stamp) if options.merge else None
            earlier = read_earlier(folder, target.stamp, options.shard or Shard()) if options.failed else None
        finally:
            forget_last_run(folder)
        evidence = merged or _run_cases(options, target, earlier)
        found = evidence.results
        write_evidence(folder, evidence)
        if options.shard:
            return decide_cases(evidence)
        return decide(criteria, target, evidence, others)

    return deliver(
        reach,
        [folder / "verdict.json", options.json],
        [folder / "comment.md", options.markdown],
        also=lambda summary: write_reports(folder, summary, found),
        shard=options.shard and str(options.shard),
    )


def _run_cases(options: argparse.Namespace, target: Target, earlier: Evidence | str | None) -> Evidence:
    runs, shard = plan_runs(target.checkout, options.pytest_args), options.shard or Shard()
    settled = earlier.settled if isinstance(earlier, Evidence) else set()
    with base_commit(target, options.accept) as base:
        evidence = gather(target, runs, options.output, shard, settled, base)
    if isinstance(earlier, Evidence):
        return after(earlier, evidence)
    if earlier:
        return replace(evidence, notes=(f"every case ran, as the last attempt is of no use: {earlier}",))
    return evidence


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
    add("--cases-only", action="store_true", help="report coverage, but leave its statuses to another job")
    add("--against-base", action="store_true", help="also compare each case's single card with the base's")
    add(
        "--accept",
        action="append",
        default=[],
        metavar="TESTS",
        help="test ids that may differ from the base",
    )
    add("--failed", action="store_true", help="keep what the last attempt on this code settled; run the rest")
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
