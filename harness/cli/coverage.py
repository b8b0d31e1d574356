"""``multigpu coverage``: Codecov's patch and project statuses, offline."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import command_parser
from harness.cli.delivery import add_verdict_options, deliver
from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.report.summary import Summary


def main(arguments: list[str]) -> int:
    parser = command_parser("coverage", "multigpu coverage --base origin/develop --report coverage.xml")
    add_verdict_options(parser)
    parser.add_argument(
        "--report",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="Cobertura XML or coverage.py data; several add up (default: coverage.xml, else .coverage*)",
    )
    parser.add_argument(
        "--patch-only", action="store_true", help="skip the project's statuses, and parse only changed files"
    )
    options = parser.parse_args(arguments)
    return deliver(lambda: _judge(options), [options.json], [options.markdown])


def _judge(options: argparse.Namespace) -> Summary:
    from harness.coverage.patch.assessment import Criteria, judge
    from harness.coverage.patch.reports import open_reports
    from harness.report.summary import Summary

    criteria = Criteria.resolve(options.base, options.base_report, options.config, options.source)
    if options.patch_only:
        criteria = criteria.only("patch")
    files = options.report or _default_reports(criteria.checkout.root)
    verdict = judge(
        criteria, open_reports(files, criteria.checkout, criteria.settings), whole=not options.patch_only
    )
    return Summary(verdict.exit_status, verdict.problems, verdict)


def _default_reports(root: Path) -> list[Path]:
    for folder in (Path(), root):
        data = [*folder.glob(".coverage"), *sorted(folder.glob(".coverage.*"))]
        if files := [*folder.glob("coverage.xml")] or data:
            return files
    raise HarnessError(
        "there is no coverage.xml or .coverage here: run the tests with coverage, or pass --report"
    )
