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
class Offer:
    """What the cache says about the cases that it knows."""

    #: Those with a result that still holds, each with a position in `loaded`. It holds only if pytest loads
    #: no other file of the project than those, since a new conftest.py or test module can change any case.
    reusable: dict[str, int] = field(default_factory=dict)
    loaded: tuple[tuple[str, ...], ...] = ()
    #: For the others: how near each came to what has changed, nearest being 0, and how long it took.
    stale: dict[str, tuple[int, float]] = field(default_factory=dict)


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
    root: str
    #: The source files that the patch changes.
    changed: tuple[str, ...]
    offer: Offer
    #: The checkout's folders that hold data files, and its links to data files.
    data_places: tuple[str, ...]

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
    #: The cases whose offered result was taken, and the project's files that collecting loaded.
    reused: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()

    def write(self, folder: Path) -> None:
        stored.write(folder / "selection", self, "multigpu-selection", _VERSION)

    @classmethod
    def read(cls, folder: Path) -> Selection:
        """Empty if pytest stopped before it had collected."""
        file = folder / "selection"
        return stored.read(file, cls, "multigpu-selection", _VERSION) if file.exists() else cls({})


@dataclass(frozen=True)
class Step:
    """One case in a pytest process, or its collection."""

    case: str
    #: How many batches the process had when it ended.
    end: int
    #: The checkout's data files that any process read meanwhile, and the paths that its jobs name.
    opened: tuple[str, ...]
    named: tuple[str, ...]
    #: Whether it changed a variable of its test module, or a fixture that outlives it.
    leaves_state: bool


@dataclass(frozen=True)
class Steps:
    collection: Step
    cases: tuple[Step, ...]
    #: The folder of pytest's `tmp_path`, if it has made one.
    temporary: tuple[str, ...]

    def write(self, process_file: Path) -> None:
        stored.write(process_file.with_suffix(".steps"), self, "multigpu-steps", _VERSION)

    @classmethod
    def read(cls, process_file: Path) -> Steps:
        return stored.read(process_file.with_suffix(".steps"), cls, "multigpu-steps", _VERSION)
