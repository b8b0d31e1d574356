"""The case that comes nearest to running some uncompared code, and what it lacks."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from harness.coverage.data import Executed
from harness.coverage.parallel.edits import Edit
from harness.coverage.parallel.statements import Statement


@dataclass(frozen=True)
class JobLines:
    """What one job of a case ran, in the files that bear on the changed parallel statements."""

    case: str
    layout: str
    ranks: int
    case_passed: bool
    #: Whether it is a passing comparison of several ranks.
    compared: bool
    #: By path, as `encode` writes them: the lines of its ranks, and of its case's single-card baselines.
    lines: dict[str, str]
    baseline_lines: dict[str, str]
    #: For the name of each of those files, such as modeling.py, the lines that ran in all files of that name.
    namesake_lines: dict[str, int]

    @property
    def layout_words(self) -> set[str]:
        return set(re.findall("[a-z]+", self.layout))

    def ran(self, lines: Collection[tuple[str, int]], *, on_baseline: bool = False) -> int:
        """How many of these lines ran."""
        files = self.baseline_lines if on_baseline else self.lines
        ran = {path: Executed.decode(files.get(path, "")).numbers() for path in {path for path, _ in lines}}
        return sum(line in ran[path] for path, line in lines)


def advise(edits: Sequence[Edit], file: Sequence[Statement], jobs: Sequence[JobLines]) -> str:
    """What to do about the uncompared `edits` of one function. `file` is all the statements of its file."""
    first = edits[0].statement
    wanted = {line for edit in edits for line in edit.proof}
    bodies = [statement for statement in file if statement.in_function]
    function = wanted | {(s.path, line) for s in bodies if s.owner == first.owner for line in s.proof}
    others = {(s.path, line) for s in bodies for line in s.proof}
    words = _layout_words(edits, file)
    under = f" under a layout with {' and '.join(sorted(words))}" if words else " on several ranks"
    if not jobs:
        return f"write a case in which `parity` runs it{under}"

    def nearness(job: JobLines) -> tuple[int, ...]:
        shared = name_parts(job.case) & name_parts(first.path)
        return (
            *(bool(job.ran(lines)) for lines in (function, others)),
            job.case_passed,
            len(words & job.layout_words),
            job.ran(function),
            len(shared),
            job.namesake_lines.get(PurePosixPath(first.path).name, 0),
            job.compared,
            -job.ranks,
        )

    job = max(jobs, key=nearness)
    if not job.ran(function):
        return f"no comparison runs it; extend {job.case}, the nearest, to run it{under}"
    if not job.case_passed:
        return f"{job.case} runs it, but does not pass"
    if not job.compared:
        return f"{job.case} runs it, but compares no ranks; extend it so that `parity` runs it{under}"
    return f"extend {job.case}, which runs the function, to reach these lines{under}"


def _layout_words(edits: Sequence[Edit], file: Sequence[Statement]) -> frozenset[str]:
    """Those of the edits themselves, or else of their function."""
    own = frozenset().union(*(edit.needs | edit.statement.layout_words for edit in edits))
    return own or frozenset().union(*(s.layout_words for s in file if s.owner == edits[0].statement.owner))


@cache
def name_parts(text: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z0-9]+", text.lower()))
