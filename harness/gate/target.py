"""The code that a gate run tests: where it is imported from, and what it was at the time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.coverage.measuring.tracing import Scope
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.cobertura import digest
from harness.coverage.patch.scope import packages, under
from harness.coverage.patch.source import project_at
from harness.errors import HarnessError


@dataclass(frozen=True)
class Stamp:
    """What a run tested. Two runs can be merged only if their stamps are equal."""

    commit: str
    #: The digest of each tracked file that differs from the commit, and of each untracked Python file.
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
    #: The files that bear on changed parallel statements. They are traced even outside the packages.
    parallel_files: frozenset[str]

    @classmethod
    def of(
        cls, checkout: Checkout, sources: Sequence[str], against: str | None, parallel_files: Iterable[str]
    ) -> Target:
        traced = frozenset(path for path in parallel_files if under(path, sources or [""]))
        if not (sources := sources or packages(checkout)):
            raise HarnessError(f"{checkout.root} has no top-level package: name the code with --source")
        branch = project_at(checkout.root).coverage.config.branch
        stamp = Stamp(checkout.head, _edits(checkout), tuple(sorted(sources)), branch, against)
        return cls(checkout, stamp, traced)

    @property
    def files(self) -> list[str]:
        """The source files that are measured."""
        return [p for p in self.checkout.files if p.endswith(".py") and under(p, self.stamp.sources)]

    @cached_property
    def traced_files(self) -> frozenset[str]:
        return self.parallel_files.union(self.files)

    @property
    def homes(self) -> set[Path]:
        """The paths of the top-level packages and modules that must be imported from the checkout."""
        root = self.checkout.root
        places = filter(None, (*self.stamp.sources, *packages(self.checkout)))
        return {home for place in places for home in _homes(root, root / place)}

    @property
    def import_path(self) -> list[Path]:
        return list(dict.fromkeys([self.checkout.root, *sorted(home.parent for home in self.homes)]))

    @property
    def scope(self) -> Scope:
        outside = (path for path in self.parallel_files if not under(path, self.stamp.sources))
        places = (self.checkout.root / source for source in (*self.stamp.sources, *outside))
        folders = {str(place if place.is_dir() else place.parent) for place in places}
        watched = {home.name.removesuffix(".py") for home in self.homes}
        return Scope(self.stamp.branch, tuple(sorted(folders)), watched=tuple(sorted(watched)), inputs=True)

    def require_our_harness(self) -> None:
        """The checkout comes first on the import path, where a `harness` of its own would hide ours."""
        for folder in self.import_path:
            names = (folder / "harness" / "__init__.py", folder / "harness.py")
            if (other := next(filter(Path.is_file, names), None)) and not (
                folder / "harness/gate/plan.py"
            ).exists():
                raise HarnessError(
                    f"pytest-multigpu's package is named `harness`, and here that name imports {other}: "
                    "rename that one, since a case cannot import both"
                )

    def edited_since(self) -> list[str]:
        """The measured files that are no longer what the stamp says."""
        edited = {path for path, _ in self.stamp.edits.items() ^ _edits(self.checkout).items()}
        return sorted(edited & self.traced_files)


def _edits(checkout: Checkout) -> dict[str, str]:
    paths = checkout.differing(checkout.head) | {
        path for path in checkout.untracked() if path.endswith(".py")
    }
    return {path: digest(file) if (file := checkout.root / path).is_file() else "" for path in sorted(paths)}


def _homes(root: Path, place: Path) -> Iterator[Path]:
    """Where `place` is imported from: as part of a namespace package, and as part of a regular one."""
    parts = place.relative_to(root).parts
    yield root.joinpath(*parts[: 2 if parts[0] == "src" else 1])
    while place.parent != root and (place.parent / "__init__.py").is_file():
        place = place.parent
    if (place / "__init__.py").is_file():
        yield place
