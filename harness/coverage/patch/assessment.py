"""Judge coverage against a diff. What the reports cannot show is a problem, never a pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from harness.coverage.patch.base_settings import codecov_settings, coverage_settings
from harness.coverage.patch.checkout import Change, Checkout
from harness.coverage.patch.lines import FileCoverage, Report, Totals
from harness.coverage.patch.reports import LazyReport, add_up, other_copies, read_base
from harness.coverage.patch.rules import Kind
from harness.coverage.patch.scope import expected_in_report, locate, locate_all, packages
from harness.coverage.patch.settings import Settings, load_settings
from harness.coverage.patch.source import Outline, Project, project_at
from harness.coverage.patch.statuses import Reports, Status, evaluate


@dataclass(frozen=True)
class Criteria:
    """What a patch is judged by. It is read before any test runs, so that a mistake in it shows early."""

    checkout: Checkout
    settings: Settings
    base: str
    #: The commit at which the checkout left `base`.
    fork: str
    #: The folders and files that a report must cover, when the user or coverage.py's settings name them.
    sources: Sequence[str]
    #: coverage.py's settings at `fork`, unless they cannot be read.
    base_project: Project | None
    notes: Sequence[str] = ()
    base_report: Report | None = None
    base_behind: int = 0

    @classmethod
    def resolve(
        cls, base: str, base_report: Path | None, config: Path | None, sources: Sequence[str]
    ) -> Criteria:
        checkout = Checkout.around(Path.cwd())
        fork = checkout.merge_base(base)
        settings = (
            load_settings(config)
            if config
            else codecov_settings(checkout, fork, has_base_report=base_report is not None)
        )
        project, notes = coverage_settings(checkout, fork)
        places = (
            locate_all(sources, checkout)
            if sources
            else _configured_sources(checkout, project or project_at(checkout.root))
        )
        report, behind = read_base(base_report, checkout, fork, settings) if base_report else (None, 0)
        return cls(checkout, settings, base, fork, places, project, [*settings.notes, *notes], report, behind)

    def only(self, *kinds: Kind) -> Criteria:
        """With the statuses of every other kind switched off."""
        rules = tuple(rule for rule in self.settings.rules if rule.kind in kinds)
        return replace(self, settings=replace(self.settings, rules=rules))


def _configured_sources(checkout: Checkout, base: Project) -> list[str]:
    """The sources in coverage.py's settings. A patch can add to the base's, but cannot take one away."""
    before, after = (
        {place for source in project.sources if (place := locate(source, checkout)) is not None}
        for project in (base, project_at(checkout.root))
    )
    return sorted(after if before == after else after.union(before or packages(checkout)))


@dataclass(frozen=True)
class CoverageVerdict:
    criteria: Criteria
    #: The added lines of each changed file that has coverable ones.
    patch: Report
    #: The whole report, unless only the patch was judged.
    report: Report | None
    head: Totals | None
    base: Totals | None
    statuses: Sequence[Status]
    #: Why the statuses cannot be trusted.
    problems: Sequence[str]
    notes: Sequence[str]

    @property
    def patch_totals(self) -> Totals:
        return Totals.of(self.patch.values())

    @property
    def exit_status(self) -> int:
        return 2 if self.problems else 0 if all(status.passed for status in self.statuses) else 1


def judge(criteria: Criteria, measurements: Sequence[LazyReport], *, whole: bool = True) -> CoverageVerdict:
    """Without `whole`, only the changed files are parsed, and there are no project figures."""
    settings, root = criteria.settings, criteria.checkout.root
    project = project_at(root)
    reported = {path for measurement in measurements for path in measurement.paths}
    changes = criteria.checkout.changes(
        criteria.fork, {".py", *(PurePosixPath(path).suffix for path in reported)}
    )
    added = {change.path: change.added for change in changes if change.path}

    def counts(path: str) -> bool:
        return not settings.ignores(path) and (not path.endswith(".py") or project.reports_on(path))

    wanted = set(filter(counts, reported if whole else reported & added.keys()))
    measured = [measurement.read(wanted) for measurement in measurements]
    report = add_up(root, measured)
    head, base = (
        _as_counted(report, settings),
        criteria.base_report and _as_counted(criteria.base_report, settings),
    )
    patch = {
        path: file
        for path in sorted(added.keys() & head.keys())
        if (file := head[path].only(added[path])).statements
    }
    reports = Reports(head, patch, base, _removed(base or {}, changes))

    changed = [path for path in sorted(added) if path.endswith(".py") and counts(path)]
    expected = expected_in_report(changed, criteria.sources, reported, criteria.checkout)
    outlines = {path: Outline.of(root, path) for path in changed if path in report or path in expected}
    problems = other_copies(measurements, root, wanted)
    for measurement, files in zip(measurements, measured, strict=True):
        problems.extend(
            f"{measurement.name} does not fit {path}: {mismatch}. It was measured on another commit, "
            "or with other exclusions: measure again, on this checkout"
            for path, outline in outlines.items()
            if outline and path in files and (mismatch := outline.mismatch(files[path]))
        )
    problems.extend(_absent({path: outlines[path] for path in outlines if path not in report}, added))

    unmeasured = [path for path in changed if added[path] and path not in outlines]
    return CoverageVerdict(
        criteria,
        patch,
        report if whole else None,
        Totals.of(head.values()) if whole else None,
        Totals.of(base.values()) if whole and base else None,
        [evaluate(rule, reports, settings) for rule in settings.rules],
        problems,
        list(_notes(criteria, changes, unmeasured)),
    )


def _as_counted(report: Report, settings: Settings) -> Report:
    if not settings.partials_as_hits:
        return report
    return {path: file | FileCoverage(file.statements, file.partials) for path, file in report.items()}


def _removed(base: Report, changes: Sequence[Change]) -> Report:
    return {
        c.old_path: base[c.old_path].only(c.removed) for c in changes if c.old_path and c.old_path in base
    }


def _absent(outlines: Mapping[str, Outline | None], added: Mapping[str, frozenset[int]]) -> Iterator[str]:
    for path, outline in outlines.items():
        if added[path] and (outline is None or outline.statements & added[path]):
            yield (
                f"{path} has changed, but no report has it: measure with `source` set, so that files "
                "which never ran are listed too. If it is not meant to be covered, `ignore` it in "
                "codecov.yml, or name the packages that are with --source"
            )


def _notes(criteria: Criteria, changes: Collection[Change], unmeasured: Sequence[str]) -> Iterator[str]:
    yield from criteria.notes
    if not changes:
        yield f"no source file differs from {criteria.base}"
    if not criteria.settings.rules:
        yield "no status is switched on, so no coverage target was checked"
    if criteria.base_behind:
        yield f"the base report is {criteria.base_behind} commits behind the base"
    if unmeasured:
        more = f" and {len(unmeasured) - 5} more" if len(unmeasured) > 5 else ""
        yield f"changed, but outside the measured source: {', '.join(unmeasured[:5])}{more}"
