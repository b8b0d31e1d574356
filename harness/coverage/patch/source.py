"""Turn what ran into statements and branches, by coverage.py's parser and the checkout's settings for it."""

from __future__ import annotations

import gc
import multiprocessing
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import cast

from coverage import Coverage, CoverageData, CoverageException
from coverage.files import GlobMatcher, prep_patterns
from coverage.python import PythonFileReporter
from coverage.results import analysis_from_file_reporter

from harness.coverage.data import Arc, Executed
from harness.coverage.patch.lines import Branches, FileCoverage
from harness.errors import HarnessError

#: Parsing this many files takes about as long as starting a process.
_FILES_PER_TASK = 16


@dataclass(frozen=True)
class Project:
    """A checkout's coverage.py settings."""

    root: Path
    coverage: Coverage
    omit: GlobMatcher
    includes: tuple[GlobMatcher, ...]

    def reports_on(self, path: str) -> bool:
        file = str(self.root / path)
        return not self.omit.match(file) and all(include.match(file) for include in self.includes)

    @property
    def sources(self) -> list[str]:
        config = self.coverage.config
        return [*(config.source or ()), *config.source_pkgs, *config.source_dirs]


@cache
def project_at(root: Path) -> Project:
    start = Path.cwd()
    os.chdir(root)  # coverage.py finds its settings, and anchors their patterns, in the working folder.
    try:
        coverage = Coverage(data_file=None)
        coverage.get_exclude_list()  # Loads the plugins that add settings.
        config = coverage.config
        includes = [patterns for patterns in (config.run_include, config.report_include) if patterns]
        omit = GlobMatcher(prep_patterns([*config.run_omit, *(config.report_omit or ())]), "omit")
        return Project(
            root, coverage, omit, tuple(GlobMatcher(prep_patterns(p), "include") for p in includes)
        )
    except (CoverageException, ImportError) as error:
        raise HarnessError(f"coverage.py cannot use its settings in {root}: {error}") from None
    finally:
        os.chdir(start)


def analyse(
    root: Path, executed: Mapping[str, Executed], folder: Path | None = None
) -> dict[str, FileCoverage]:
    """Parse each file, on every core. `folder` holds the files, where they are not the checkout's."""
    task = partial(_analyse_file, root, folder or root)
    workers = min(len(os.sched_getaffinity(0)), len(executed) // _FILES_PER_TASK)
    if workers < 2:
        files = list(map(task, executed, executed.values()))
    else:
        project_at(root)
        fork = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(workers, fork, initializer=_collect_garbage_rarely) as pool:
            files = list(pool.map(task, executed, executed.values(), chunksize=_FILES_PER_TASK // 2))
    return {path: file for path, file in zip(executed, files, strict=True) if file is not None}


def _collect_garbage_rarely() -> None:
    """Parsing makes many objects and no cycles, so frequent garbage collection only wastes time."""
    gc.freeze()
    gc.set_threshold(500_000)


@dataclass(frozen=True)
class _OneFile:
    """A stand-in for CoverageData, with only the methods that an analysis calls."""

    executed: Executed

    def has_arcs(self) -> bool:
        return self.executed.arcs is not None

    def lines(self, _: str) -> set[int]:
        return self.executed.numbers()

    def arcs(self, _: str) -> frozenset[Arc] | None:
        return self.executed.arcs


def _analyse_file(root: Path, folder: Path, path: str, executed: Executed) -> FileCoverage | None:
    reporter = _parse(root, folder / path)
    if reporter is None:
        return None
    analysis = analysis_from_file_reporter(cast(CoverageData, _OneFile(executed)), 0, reporter, path)
    branches = {}
    if executed.arcs is not None:
        missing = analysis.missing_branch_arcs()
        for line, (total, taken) in analysis.branch_stats().items():
            names = frozenset("exit" if end < 0 else str(end) for end in missing[line])
            if line in analysis.statements:
                branches[line] = Branches(total, taken, names if len(names) == total - taken else frozenset())
    file = FileCoverage(frozenset(analysis.statements), frozenset(analysis.executed), branches)
    if branches and executed.lines:  # Some of the data has no branches.
        file |= FileCoverage(
            file.statements, file.ran & reporter.translate_lines(Executed(executed.lines).numbers())
        )
    return file


def _parse(root: Path, file: Path) -> PythonFileReporter | None:
    coverage = project_at(root).coverage
    reporter = PythonFileReporter(str(file), coverage)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler's remarks on the source are not ours to print.
            reporter.lines()
    except (CoverageException, SyntaxError, ValueError) as error:
        if coverage.config.ignore_errors:
            return None
        raise HarnessError(
            f"{file} cannot be analysed ({error}): mend it, or `ignore` it in codecov.yml"
        ) from None
    return reporter


@dataclass(frozen=True)
class Outline:
    """Where a file in the checkout has code, which shows whether a report was measured on it."""

    statements: frozenset[int]
    #: The first line of everything but blank lines and comments, excluded or not.
    starts: frozenset[int]
    continuations: frozenset[int]

    @classmethod
    def of(cls, root: Path, path: str) -> Outline | None:
        reporter = _parse(root, root / path)
        if reporter is None:
            return None
        text = reporter.source().split("\n")
        code = frozenset(number for number, line in enumerate(text, 1) if line.strip()[:1] not in ("", "#"))
        continuations = frozenset(n for n in range(1, len(text) + 1) if reporter.parser.first_line(n) != n)
        return cls(frozenset(reporter.lines()), code - continuations, continuations)

    def mismatch(self, measured: FileCoverage | Executed) -> str | None:
        """Why `measured` cannot describe this file."""
        if isinstance(measured, Executed):
            # Python 3.10 runs line 1 of a file that has no code.
            stray, unlisted = measured.numbers() - self.starts - self.continuations - {0, 1}, frozenset[int]()
        else:
            stray, unlisted = set(measured.statements - self.starts), self.statements - measured.statements
        if stray:
            return f"it lists line {min(stray)}, where no statement starts"
        return f"it lacks the statement on line {min(unlisted)}" if unlisted else None
