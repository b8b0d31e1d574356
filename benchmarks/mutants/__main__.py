"""Draws mutants of PaddleNLP's parallel statements, and reports which of them the built-in cases turn red.

MEASURED is the output folder of compared_statements.py, which says what each case runs. Each result is added
to RESULTS, a JSON file. A mutant that is already there is not run again.

python -m benchmarks.mutants MEASURED RESULTS [--seed 1] [--count 100]
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
import tempfile
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from benchmarks.mutants.sites import draw, read_sites
from benchmarks.mutants.trial import Result, Trials
from harness.builtin import pytest_arguments

#: Many times what the slowest job takes.
TIMEOUT = 40


def read_results(file: Path) -> list[Result]:
    return msgspec.json.decode(file.read_bytes(), type=list[Result]) if file.exists() else []


class _Round:
    """A pytest plugin that runs the trials in place of the collected cases."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        options, root = self._options, Path(importlib.util.find_spec("paddlenlp").origin).parents[1]
        sites = read_sites(options.measured, root, {item.nodeid for item in session.items})
        print(f"{len(sites)} sites: {dict(Counter(site.mutant.operator for site in sites))}", flush=True)
        trials, drawn = Trials(session.items, root, self._folder), draw(sites, options.count, options.seed)
        stored = {result.mutant: result for result in read_results(options.results)}
        results = [stored[site.mutant] for site in drawn if site.mutant in stored]
        for site in (site for site in drawn if site.mutant not in stored):
            results.append(trials.judge(site))
            options.results.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
            print(f"{len(results):3} {results[-1].outcome:8} {site.mutant}", flush=True)
        print_table(results)
        return True


def print_table(results: list[Result]) -> None:
    columns = ("caught", "crashed", "survived, traces differ", "survived, traces identical")

    def column(result: Result) -> str:
        return result.outcome if result.case else columns[2 if result.changed else 3]

    counts = Counter((row, column(result)) for result in results for row in (result.mutant.operator, "all"))
    print(f"| Operator | {' | '.join(columns)} |\n|---|---|---|---|---|")
    for row in (*sorted({result.mutant.operator for result in results}), "all"):
        print(f"| {row} | {' | '.join(str(counts[row, name]) for name in columns)} |")
    for result in (result for result in results if not result.case):
        print(f"{column(result)} ({len(result.green)} of {result.reaching} cases ran): {result.mutant}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measured", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-qq", "-n0", f"--multigpu-timeout={TIMEOUT}", f"--multigpu-report={folder}/report"]
        arguments.append(f"--basetemp={folder}/tests")
        return pytest.main(pytest_arguments(arguments), [_Round(options, Path(folder))])


if __name__ == "__main__":
    sys.exit(main())
