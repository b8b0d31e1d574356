"""What the gate tells its pytest runs, and what they tell it besides their report."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from harness import stored
from harness.coverage.measuring.tracing import Scope
from harness.parity.base_commit import BaseCommit

#: Names the folder that holds these files and every process's coverage.
FOLDER_VARIABLE = "MULTIGPU_GATE_FOLDER"
_VERSION = 1


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def share(self, ids: list[str]) -> set[str]:
        """Neighbours stay together, since the layouts of one test share a baseline."""
        first, last = (len(ids) * number // self.count for number in (self.number - 1, self.number))
        return set(sorted(ids)[first:last])


@dataclass(frozen=True)
class GateConfig:
    scope: Scope
    #: The checkout's files and tests to collect. None to run the cases inside `cases_folder` instead.
    own: tuple[str, ...] | None
    #: The gate's own. A checkout of the harness itself has another, and imports that.
    cases_folder: str
    shard: Shard
    #: The cases that need not run again after an earlier attempt.
    settled: tuple[str, ...]
    #: The values of ``--deselect`` on the gate's command line.
    deselected: tuple[str, ...]
    #: For ``--against-base``: the merge base, then the earlier commits that accept tests, newest first.
    bases: tuple[BaseCommit, ...]

    def write(self, folder: Path) -> None:
        stored.write(folder / "config", self, "multigpu-gate-config", _VERSION)

    @classmethod
    def read(cls, folder: Path) -> GateConfig:
        return stored.read(folder / "config", cls, "multigpu-gate-config", _VERSION)


@dataclass(frozen=True)
class Place:
    path: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Selection:
    """The cases of this shard, whether or not they run again, by id."""

    places: dict[str, Place]
    #: Those that were left to other shards.
    elsewhere: tuple[str, ...] = ()
    #: How many the command line left out.
    deselected: int = 0
    #: The files that did not import, with the error, and those that were skipped whole, with the reason.
    broken: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        stored.write(folder / "selection", self, "multigpu-selection", _VERSION)

    @classmethod
    def read(cls, folder: Path) -> Selection:
        """Empty if pytest stopped before it had collected."""
        file = folder / "selection"
        return stored.read(file, cls, "multigpu-selection", _VERSION) if file.exists() else cls({})
