"""The code that a gate run tests: where it is imported from, and what it was at the time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.coverage.measuring.tracing import Scope
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.cobertura import digest
from harness.coverage.patch.scope import packages, under
from harness.coverage.patch.source import project_at
from harness.errors import HarnessError


@dataclass(frozen=True)
class Stamp:
    """Two runs add up only if this is equal."""

    commit: str
    #: The digest of each Python file that differs from the commit.
    edits: dict[str, str]
    sources: tuple[str, ...]
    branch: bool
    #: The commit that single cards are compared with.
    against: str | None = None

    def difference(self, here: Stamp) -> str | None:
        if self.commit != here.commit:
            return f"it ran on commit {self.commit[:7]}, and the checkout is at {here.commit[:7]}"
        if edited := sorted(self.edits.items() ^ here.edits.items()):
            return f"it ran another {edited[0][0]} than the checkout's"
        return (
            None
            if self == here
            else "it ran with another --source or --against-base, or other coverage settings"
        )


@dataclass(frozen=True)
class Target:
    checkout: Checkout
    stamp: Stamp

    @classmethod
    def of(cls, checkout: Checkout, sources: Sequence[str], against: str | None) -> Target:
        if not (sources := sources or packages(checkout)):
            raise HarnessError(f"{checkout.root} has no top-level package: name the code with --source")
        branch = project_at(checkout.root).coverage.config.branch
        return cls(checkout, Stamp(checkout.head, _edits(checkout), tuple(sorted(sources)), branch, against))

    @property
    def files(self) -> list[str]:
        """The source files that are measured."""
        return [p for p in self.checkout.files if p.endswith(".py") and under(p, self.stamp.sources)]

    @property
    def homes(self) -> set[Path]:
        """The top-level packages and modules that have to come from the checkout."""
        root = self.checkout.root
        places = filter(None, (*self.stamp.sources, *packages(self.checkout)))
        return {home for place in places for home in _homes(root, root / place)}

    @property
    def import_path(self) -> list[Path]:
        return list(dict.fromkeys([self.checkout.root, *sorted(home.parent for home in self.homes)]))

    @property
    def scope(self) -> Scope:
        places = (self.checkout.root / source for source in self.stamp.sources)
        folders = {str(place if place.is_dir() else place.parent) for place in places}
        watched = {home.name.removesuffix(".py") for home in self.homes}
        return Scope(self.stamp.branch, tuple(sorted(folders)), watched=tuple(sorted(watched)))

    def edited_since(self) -> list[str]:
        """The measured files that are no longer what the stamp says."""
        edited = {path for path, _ in self.stamp.edits.items() ^ _edits(self.checkout).items()}
        return sorted(edited.intersection(self.files))


def _edits(checkout: Checkout) -> dict[str, str]:
    changes = checkout.changes(checkout.head, {".py"})
    gone = {change.old_path: "" for change in changes if change.old_path}
    return gone | {change.path: digest(checkout.root / change.path) for change in changes if change.path}


def _homes(root: Path, place: Path) -> Iterator[Path]:
    """Where `place` is imported from: as part of a namespace package, and as part of a regular one."""
    parts = place.relative_to(root).parts
    yield root.joinpath(*parts[: 2 if parts[0] == "src" else 1])
    while place.parent != root and (place.parent / "__init__.py").is_file():
        place = place.parent
    if (place / "__init__.py").is_file():
        yield place
