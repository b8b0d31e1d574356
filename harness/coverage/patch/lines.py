"""What a coverage report says about lines, and Codecov's way of counting them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property


@dataclass(frozen=True)
class Branches:
    """The branches that leave one line."""

    total: int
    taken: int
    #: Where the others lead, when the report says.
    missing: frozenset[str] = frozenset()

    def __or__(self, other: Branches) -> Branches:
        if self.missing and other.missing and self.total == other.total:
            missing = self.missing & other.missing
            return Branches(self.total, self.total - len(missing), missing)
        return min(self, other, key=lambda branches: branches.total - branches.taken)


@dataclass(frozen=True)
class FileCoverage:
    """One file's statements, each known by its first line."""

    statements: frozenset[int]
    ran: frozenset[int]
    branches: Mapping[int, Branches] = field(default_factory=dict)

    @cached_property
    def partials(self) -> frozenset[int]:
        return frozenset(line for line, ways in self.branches.items() if 0 < ways.taken < ways.total)

    @cached_property
    def misses(self) -> frozenset[int]:
        return (self.statements - self.ran) | {line for line, ways in self.branches.items() if not ways.taken}

    @property
    def hits(self) -> frozenset[int]:
        return self.statements - self.misses - self.partials

    def only(self, lines: Collection[int]) -> FileCoverage:
        branches = {line: self.branches[line] for line in lines if line in self.branches}
        return FileCoverage(self.statements.intersection(lines), self.ran.intersection(lines), branches)

    def __or__(self, other: FileCoverage) -> FileCoverage:
        """The better of the two reports on each line. As on Codecov, a plain hit outranks a partial."""
        branches = {**self.branches, **other.branches}
        for line in self.branches.keys() & other.branches.keys():
            branches[line] = self.branches[line] | other.branches[line]
        for line in self.ran.difference(self.branches) | other.ran.difference(other.branches):
            branches.pop(line, None)
        return FileCoverage(self.statements | other.statements, self.ran | other.ran, branches)


#: Files by their path from the root of the checkout.
Report = Mapping[str, FileCoverage]


def merge(files: Iterable[tuple[str, FileCoverage]]) -> dict[str, FileCoverage]:
    merged: dict[str, FileCoverage] = {}
    for path, file in files:
        merged[path] = merged[path] | file if path in merged else file
    return merged


@dataclass(frozen=True)
class Totals:
    files: int = 0
    hits: int = 0
    misses: int = 0
    partials: int = 0
    branches: int = 0

    @classmethod
    def of(cls, files: Iterable[FileCoverage]) -> Totals:
        """Files without a statement do not count."""
        rows = [
            (
                1,
                len(f.statements) - len(f.misses) - len(f.partials),
                len(f.misses),
                len(f.partials),
                len(f.branches),
            )
            for f in files
            if f.statements
        ]
        return cls(*map(sum, zip(*rows, strict=True)))

    @property
    def lines(self) -> int:
        return self.hits + self.misses + self.partials

    @property
    def percent(self) -> Decimal | None:
        """Kept to the five decimals that Codecov compares."""
        return Decimal(f"{self.hits / self.lines * 100:.5f}") if self.lines else None


def spans(lines: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last line of each run of strictly consecutive lines."""
    runs: list[tuple[int, int]] = []
    for line in sorted(lines):
        if runs and runs[-1][1] == line - 1:
            runs[-1] = (runs[-1][0], line)
        else:
            runs.append((line, line))
    return runs
