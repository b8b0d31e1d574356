"""coverage.py's tracer in one process of a run, and the small file that the process leaves.

`Coverage.save` walks the whole source tree and writes a row for each file, in every process. This module
drains the tracer itself instead, so a forked rank pays only for the lines that it ran.
"""

import os
import sys
import threading
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coverage import Coverage

from harness import stored
from harness.coverage.data import Arc, Executed, encode, union
from harness.patching import replace

FORMAT, VERSION = "multigpu-coverage", 1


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


@dataclass(frozen=True)
class Traced:
    """What one process ran."""

    #: For each source file, what `encode` made of each batch of lines or arcs.
    files: dict[str, tuple[str, ...]]
    #: The folders, or the file, of each watched module that was imported.
    origins: dict[str, tuple[str, ...]]


def read_traced(file: Path) -> Traced:
    return stored.read(file, Traced, FORMAT, VERSION)


def executed_by(processes: Iterable[Traced], files: Container[str] | None = None) -> dict[str, Executed]:
    """What ran in each file. Most batches are the same on many ranks, so each is decoded only once."""
    batches = {(file, text) for each in processes for file, texts in each.files.items() for text in texts}
    return union((file, Executed.decode(text)) for file, text in batches if files is None or file in files)


class Tracer:
    """Measures from `start` on. A forked child carries on with what its parent has seen."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._batches = _Batches()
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
        os.register_at_fork(before=self._drain, after_in_child=self._restart_after_fork)

    def start(self) -> None:
        """Take over from any other measurement, such as those that coverage.py's `patch` setting starts."""
        self._running = True
        while (other := Coverage.current()) and other is not self._coverage:
            replace(other, "_auto_save", False)
            other.stop()
        if other is None:
            self._coverage.start()
            replace(self._coverage._collector, "covdata", self._batches)
            if self._scope.packages:
                replace(self._coverage._inorout.source_pkgs_match, "modules", list(self._scope.packages))

    def stop(self) -> None:
        self._running = False
        if (current := Coverage.current()) and current is self._coverage:
            current.stop()

    def save(self, file: Path) -> None:
        """Write all that has run so far. Any thread may call this, and more than once."""
        with self._lock:
            self._drain()
            origins = {
                name: _origin(sys.modules[name]) for name in self._scope.watched if name in sys.modules
            }
            stored.write(file, Traced(self._batches.files, origins), FORMAT, VERSION)

    def _drain(self) -> None:
        with self._lock:
            self._coverage._collector.flush_data()

    def _restart_after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._running:
            self.start()


class _Batches:
    """A stand-in for CoverageData, with only the methods that a tracer calls."""

    def __init__(self) -> None:
        self.files: dict[str, tuple[str, ...]] = {}

    def add_lines(self, ran: Mapping[str, Collection[int] | Collection[Arc]]) -> None:
        for file, batch in ran.items():
            self.files[file] = (*self.files.get(file, ()), encode(batch))

    add_arcs = add_lines

    def add_file_tracers(self, _: object) -> None:
        pass


def _origin(module: object) -> tuple[str, ...]:
    # An attribute look-up on a lazy module could import more of it.
    attributes = getattr(module, "__dict__", {})
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return tuple(os.path.realpath(place) for place in places if isinstance(place, str))
