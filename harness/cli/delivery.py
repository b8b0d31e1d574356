"""What ``coverage`` and ``gate`` share: the criteria of a verdict, and its delivery."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.report.summary import Summary


def add_verdict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--base",
        required=True,
        metavar="REF",
        help="the branch that the patch is for, such as origin/develop",
    )
    add("--base-report", type=Path, metavar="FILE", help="the base's coverage, for `auto` targets and deltas")
    add(
        "--source",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="a package or folder that must be covered; repeatable (default: `source` in coverage.py's "
        "settings, else the checkout's packages)",
    )
    add("--config", type=Path, metavar="FILE", help="the codecov.yml to judge by (default: the base's)")
    add("--json", type=Path, metavar="FILE", help="write the verdict as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the pull request's comment")


def deliver(
    reach: Callable[[], Summary],
    json_files: list[Path | None],
    markdown_files: list[Path | None],
    *,
    also: Callable[[Summary], None] = lambda _: None,
    old_files: Sequence[Path] = (),
    shard: str | None = None,
) -> int:
    """Reach a verdict and show it. `also` writes further files, in place of `old_files`.

    The old files go first, so that neither a kill nor a full disk can leave an earlier pass in place.
    """
    files = [*filter(None, (*json_files, *markdown_files)), *old_files]
    _remove(files)
    from harness.report import github, markdown
    from harness.report.summary import Summary, as_json, as_text, printable

    def write(summary: Summary) -> None:
        texts = [
            (json_files, json.dumps(as_json(summary), indent=2) + "\n"),
            (markdown_files, markdown.comment(summary)),
        ]
        try:
            also(summary)
            for copies, text in texts:
                for file in filter(None, copies):
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(text, encoding="utf-8")
        except OSError as error:
            _remove(files)
            raise _unwritable(error) from None

    write(Summary(2, ["the run stopped before it reached a verdict: see its log"], shard=shard))
    with github.plain_log():
        try:
            summary = reach()
        except (HarnessError, OSError) as error:
            summary = Summary(2, [str(error)])
        summary = replace(summary, shard=shard)
        write(summary)
        print(as_text(summary), flush=True)
        # Actions reads the two streams apart, so only standard output is sure to be inside the plain log.
        errors = sys.stdout if github.in_actions() else sys.stderr
        for problem in summary.problems:
            print("error:", "\n".join(map(printable, problem.split("\n"))), file=errors, flush=True)
    if github.in_actions():
        github.publish(summary)
    return summary.exit_status


def _remove(files: Iterable[Path]) -> None:
    errors = []
    for file in filter(Path.is_file, files):
        try:
            # A link may lead to standard output, and a read-only folder may hold a writable file.
            if file.is_symlink() or not os.access(file.parent, os.W_OK):
                file.write_bytes(b"")
            else:
                file.unlink()
        except OSError as error:
            errors.append(error)
    if errors:
        raise _unwritable(errors[0])


def _unwritable(error: OSError) -> HarnessError:
    return HarnessError(
        f"the verdict cannot be written ({error}), so trust no verdict that is there: "
        "free some space, or choose a folder that you may write to"
    )


def split_passed_on(arguments: list[str]) -> tuple[list[str], list[str]]:
    """A command's own arguments, and those after ``--``, which are for the program that it runs."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:cut], arguments[cut + 1 :]
