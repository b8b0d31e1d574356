"""The ``parallel`` status: a passing comparison of several ranks ran each changed parallel statement."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Literal

from harness.coverage.parallel.edits import Edit, find_edits
from harness.coverage.parallel.nearest import JobLines, advise
from harness.coverage.parallel.package import Package
from harness.coverage.parallel.statements import Statement
from harness.coverage.parallel.waivers import TRAILER, Waiver
from harness.coverage.patch.assessment import Criteria
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.rules import Rule
from harness.coverage.patch.scope import is_product, packages, under
from harness.coverage.patch.statuses import Status

#: Only the first two count for the status. The others are listed apart.
State = Literal["compared", "uncompared", "waived", "raise", "logging", "other hardware", "outside --source"]


@dataclass(frozen=True)
class Finding:
    """The changed parallel statements of one function that are in the same state."""

    path: str
    function: str
    state: State
    #: The first line of each statement.
    lines: tuple[int, ...]
    #: Those of `lines` that stand for code which was deleted beside them.
    deletions: tuple[int, ...]
    why_parallel: str
    #: What to do about uncompared statements, or the reason for a waiver.
    detail: str = ""


def count(findings: Sequence[Finding], state: State) -> int:
    return sum(len(finding.lines) for finding in findings if finding.state == state)


def parallel_status(findings: Sequence[Finding], target: Decimal) -> Status:
    rule, compared = Rule("patch", "parallel", target), count(findings, "compared")
    total = compared + count(findings, "uncompared")
    waived = f", {number} waived" if (number := count(findings, "waived")) else ""
    if not total:
        return Status(rule, True, f"no changed parallel statement needs a comparison{waived}")
    message = f"{compared} of {total} changed parallel statements compared (target {target}%){waived}"
    return Status(rule, compared * 100 >= target * total, message)


@dataclass(frozen=True)
class ParallelPatch:
    """The parallel statements that a checkout changes. They are found before any case runs."""

    criteria: Criteria
    head: Package
    edits: Sequence[Edit]
    _later: dict[str, list[Edit]] = field(default_factory=dict)

    @classmethod
    def of(cls, criteria: Criteria) -> ParallelPatch:
        checkout = criteria.checkout
        on_disk = {path for path in _source_files(checkout.files) if (checkout.root / path).is_file()}
        head = Package.in_folder(checkout.root, on_disk)
        base, changed = _package_at(checkout, criteria.fork)
        patch = cls(criteria, head, [edit for edit in find_edits(base, head, changed) if edit.reason])
        for path in changed.intersection(head.paths):
            if under(path, criteria.sources or packages(checkout)) and not patch._left_out(path):
                head.statements(path)  # A file that cannot be parsed must not pass for one without edits.
        return patch

    @property
    def files(self) -> set[str]:
        """The files whose lines can show that an edit was compared."""
        return {path for edit in self.edits for path in (edit.statement.path, *dict(edit.proof))}

    @property
    def notes(self) -> list[str]:
        return [
            f"the waiver of {waiver.pattern} in commit {waiver.commit[:7]} is void: it gives no reason"
            for waiver in self._waivers
            if not waiver.reason
        ]

    def findings(
        self, compared: Mapping[str, Collection[int]], jobs: Sequence[JobLines], devices: Collection[str]
    ) -> list[Finding]:
        """`compared` holds, for each of `files`, the lines that the ranks of passing comparisons ran."""
        groups: dict[tuple[str, str, State, str], list[Edit]] = {}
        for edit in self.edits:
            state, detail = self._state(edit, _was_compared(edit, compared, jobs), devices)
            groups.setdefault((edit.statement.path, edit.statement.owner, state, detail), []).append(edit)
        return [
            Finding(
                path,
                owner,
                state,
                tuple(dict.fromkeys(edit.statement.lines.start for edit in edits)),
                tuple(dict.fromkeys(edit.statement.lines.start for edit in edits if edit.deletion)),
                edits[0].reason or "",
                advise(edits, self.head.statements(path), jobs) + detail if state == "uncompared" else detail,
            )
            for (path, owner, state, detail), edits in groups.items()
        ]

    def _state(self, edit: Edit, compared: bool, devices: Collection[str]) -> tuple[State, str]:
        kind, path = edit.subject.kind, edit.statement.path
        if compared:
            return "compared", ""
        if kind in ("raise", "logging"):
            return "raise" if kind == "raise" else "logging", ""
        if edit.subject.reachable.devices.isdisjoint(devices or ["cpu", "gpu"]):
            return "other hardware", ""
        if not under(path, self.criteria.sources or [""]):
            return "outside --source", ""
        if reason := self._left_out(path):
            return "waived", reason
        waiver = next((each for each in self._waivers if each.reason and each.names(edit.statement)), None)
        if waiver and self._edited_after(waiver.commit, edit.statement):
            return "uncompared", f" (it has changed since commit {waiver.commit[:7]} waived it)"
        return ("waived", waiver.reason) if waiver else ("uncompared", "")

    def _left_out(self, path: str) -> str | None:
        if self.criteria.settings.ignores(path) and not self.criteria.settings.from_patch:
            return "codecov.yml ignores this file"
        project = self.criteria.base_project
        return "coverage.py's settings omit this file" if project and not project.reports_on(path) else None

    @cached_property
    def _waivers(self) -> list[Waiver]:
        """Newest first."""
        return [Waiver.read(*each) for each in self.criteria.checkout.trailers(self.criteria.fork, TRAILER)]

    def _edited_after(self, commit: str, statement: Statement) -> bool:
        """Whether the statement's function has changed since a commit."""
        if commit not in self._later:
            then, changed = _package_at(self.criteria.checkout, commit)
            self._later[commit] = find_edits(then, self.head, changed & self.files)
        places = ((edit.statement.path, edit.statement.owner) for edit in self._later[commit])
        return (statement.path, statement.owner) in places


def _was_compared(edit: Edit, compared: Mapping[str, Collection[int]], jobs: Sequence[JobLines]) -> bool:
    passing, statement = [job for job in jobs if job.compared], edit.statement
    # A constant's readers prove nothing if the import skipped the branch that assigns it.
    if not statement.in_function and not statement.proof.union(statement.lines).intersection(
        compared[statement.path]
    ):
        return False
    if edit.needs:
        return any(edit.needs & job.layout_words and job.ran(edit.proof) for job in passing)
    if any(line in compared[path] for path, line in edit.proof):
        return True
    # Only the other side of a comparison can take the branch for a world of one rank.
    on_one_card = not edit.subject.reachable.on_several_ranks
    return on_one_card and any(job.ran(edit.proof, on_baseline=True) for job in passing)


def _source_files(paths: Collection[str]) -> set[str]:
    return {path for path in paths if path.endswith(".py") and is_product(path)}


def _package_at(checkout: Checkout, commit: str) -> tuple[Package, set[str]]:
    """The source files at a commit, and the paths of those that differ from the checkout's."""
    changed = _source_files(checkout.differing(commit) | checkout.untracked())

    def read(path: str) -> bytes:
        file = checkout.root / path
        return file.read_bytes() if path not in changed and file.is_file() else checkout.text_at(commit, path)

    return Package(_source_files(checkout.files_at(commit)), read), changed
