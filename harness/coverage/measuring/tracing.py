"""coverage.py's tracer in one process of a run, and the small file that the process leaves.

`Coverage.save` walks the whole source tree and writes a row for each file, in every process. This module
drains the tracer itself instead, into batches. Each batch is one file that is named after its content, so the
imports that all ranks share are written once, and a forked rank pays only for the lines that it ran.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from coverage import Coverage

from harness import stored
from harness.coverage.data import Arc, Executed, encode, union
from harness.coverage.measuring.inputs import Watch
from harness.patching import replace

FORMAT, VERSION = "multigpu-coverage", 2


@dataclass(frozen=True)
class Scope:
    """What to measure, in coverage.py's terms. Paths are absolute."""

    branch: bool = False
    folders: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    omit: tuple[str, ...] = ()
    #: The top-level modules for which each process notes where it imported them from.
    watched: tuple[str, ...] = ()
    #: Whether each process also notes its other inputs, such as the files that it reads.
    inputs: bool = False


@dataclass(frozen=True, eq=False)
class Batch:
    """What a process did between two moments, such as its start and its first fork."""

    #: For each source file, what `encode` made of its lines or arcs.
    lines: dict[str, str]
    #: The observations of a `Watch`.
    inputs: tuple[str, ...] = ()

    @cached_property
    def targets(self) -> dict[str, list[str]]:
        targets: dict[str, list[str]] = {}
        for word, _, target in (observation.partition(" ") for observation in self.inputs):
            targets.setdefault(word, []).append(target)
        return targets

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(stored.dumps([self.lines, self.inputs]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Traced:
    """What one process ran."""

    batches: tuple[Batch, ...]
    #: The folders, or the file, of each watched module that was imported.
    origins: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class _ProcessFile:
    batches: tuple[str, ...]
    origins: dict[str, tuple[str, ...]]


class TraceReader:
    """Reads the files of the processes that saved to one folder, and each of their batches once."""

    def __init__(self, folder: Path) -> None:
        self._batch = cache(lambda name: stored.read(folder / f"{name}.batch", Batch, FORMAT, VERSION))

    def read(self, file: Path) -> Traced:
        process = stored.read(file, _ProcessFile, FORMAT, VERSION)
        return Traced(tuple(map(self._batch, process.batches)), process.origins)


def observed(batches: Iterable[Batch], *words: str) -> set[str]:
    """The targets of the observations that have one of these words."""
    return {target for batch in batches for word in words for target in batch.targets.get(word, ())}


def executed_by(
    processes: Iterable[Traced], files: Mapping[str, object] | None = None
) -> dict[str, Executed]:
    """What ran in each file. Many ranks run the same lines, so each text is decoded only once."""
    batches = {batch for each in processes for batch in each.batches}
    texts = {
        (file, batch.lines[file])
        for batch in batches
        for file in (batch.lines if files is None else batch.lines.keys() & files.keys())
    }
    return union((file, Executed.decode(text)) for file, text in texts)


class Tracer:
    """Measures from `start` on. A forked child carries on with what its parent has seen."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._batches: dict[str, Batch] = {}
        self._order: list[str] = []
        self._lines = _Lines()
        self._watch = Watch()
        self._lock = threading.RLock()
        self._running = False
        self._coverage: Any = Coverage(
            data_file=None,
            config_file=False,
            branch=scope.branch,
            source_dirs=list(scope.folders),
            # To find a dotted name, coverage.py imports and unloads its parents, and that breaks Paddle.
            source_pkgs=[name.partition(".")[0] for name in scope.packages],
            include=list(scope.include),
            omit=list(scope.omit),
        )
        if sys.version_info >= (3, 12) and not scope.branch:
            self._coverage.set_option("run:core", "sysmon")
        if scope.inputs:
            self._watch.start()
        os.register_at_fork(before=self.cut, after_in_child=self._restart_after_fork)

    def start(self) -> None:
        """Take over from any other measurement, such as those that coverage.py's `patch` setting starts."""
        self._running = True
        while (other := Coverage.current()) and other is not self._coverage:
            replace(other, "_auto_save", False)
            other.stop()
        if other is None:
            self._coverage.start()
            replace(self._coverage._collector, "covdata", self._lines)
            if self._scope.packages:
                replace(self._coverage._inorout.source_pkgs_match, "modules", list(self._scope.packages))
        self._is_tracing = sys.gettrace() is not None

    def stop(self) -> None:
        self._running = False
        if (current := Coverage.current()) and current is self._coverage:
            current.stop()

    def note(self, word: str, target: str) -> None:
        self._watch.note(word, target)

    @property
    def batches(self) -> list[Batch]:
        return [self._batches[name] for name in self._order]

    def check_still_tracing(self) -> None:
        """Call this on the thread that does the work."""
        if self._is_tracing and not type(sys.gettrace()).__name__.endswith("Tracer"):
            self.note("doubt", "it replaces Python's trace function")

    def cut(self) -> int:
        """End the current batch, and return how many there are."""
        with self._lock:
            self._coverage._collector.flush_data()
            batch = Batch(self._lines.take(), self._watch.drain() if self._scope.inputs else ())
            if batch.lines or batch.inputs:
                self._order.append(batch.name)
                self._batches[batch.name] = batch
            return len(self._order)

    def save(self, file: Path, folder: Path) -> None:
        """Write all that has run so far, with the batches in `folder`. Any thread may call this."""
        with self._lock:
            self.cut()
            for name, batch in self._batches.items():
                if not (path := folder / f"{name}.batch").exists():
                    stored.write(path, Batch(batch.lines, batch.inputs), FORMAT, VERSION)
            origins = {
                name: _origin(sys.modules[name]) for name in self._scope.watched if name in sys.modules
            }
            stored.write(file, _ProcessFile(tuple(self._order), origins), FORMAT, VERSION)

    def _restart_after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._running:
            self.start()


class _Lines:
    """A stand-in for CoverageData, with only the methods that a tracer calls."""

    def __init__(self) -> None:
        self._files: dict[str, set[Any]] = {}

    def add_lines(self, ran: Mapping[str, Collection[int] | Collection[Arc]]) -> None:
        for file, lines in ran.items():
            self._files.setdefault(file, set()).update(lines)

    add_arcs = add_lines

    def take(self) -> dict[str, str]:
        files, self._files = self._files, {}
        return {file: encode(sorted(files[file])) for file in sorted(files)}

    def add_file_tracers(self, _: object) -> None:
        pass


def _origin(module: object) -> tuple[str, ...]:
    # An attribute look-up on a lazy module could import more of it.
    attributes = getattr(module, "__dict__", {})
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return tuple(os.path.realpath(place) for place in places if isinstance(place, str))
