"""Writing a case's result to the store, with the state of everything that it depended on."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.coverage.measuring.inputs import LIBRARIES
from harness.coverage.measuring.tracing import Batch
from harness.gate.reuse.dependencies import Doubt, Run
from harness.gate.reuse.entries import Entry, Part
from harness.gate.reuse.states import ABSENT, States
from harness.gate.reuse.store import Store
from harness.results import CaseResult


class Keeper:
    """Reads the states after the run, and so refuses an input that has changed since `started`."""

    def __init__(
        self, store: Store, key: str, root: Path, run: Run, own: Collection[Path], started: int
    ) -> None:
        """`own` are the folders that only the harness writes to."""
        self._store, self._key, self._run, self._started = store, key, run, started
        self._states = States(root)
        self._passing = run.temporary | set(map(str, own))
        self._above = {str(parent) for path in self._passing for parent in Path(path).parents}
        self._part, self._input = cache(self._save_part), cache(self._lasting_input)
        self._save_source = cache(lambda path: store.write((root / path).read_bytes()))

    def keep(self, case: CaseResult, loaded: tuple[str, ...]) -> None:
        """Raise Doubt if the result must not be reused."""
        found = self._run.dependencies(case)
        jobs, test, others = (
            tuple(map(self._parts, found.jobs)),
            self._parts(found.test),
            self._parts(found.others),
        )
        # The logs and traces stay behind with their run.
        result = replace(case, jobs=tuple(replace(job, folder="", logs={}) for job in case.jobs))
        names = self._store.save(result), self._store.save(loaded)
        self._store.save(
            Entry(self._key, case.id, case.seconds, time.time_ns(), *names, jobs, test, others), self._key
        )

    def _parts(self, batches: Iterable[Batch]) -> tuple[str, ...]:
        parts = dict.fromkeys(map(self._part, batches))
        for part in parts:
            if isinstance(part, Doubt):
                raise part.with_traceback(None)
        return tuple(map(str, parts))

    def _save_part(self, batch: Batch) -> str | Doubt:
        lines = {self._states.relative(file): text for file, text in batch.lines.items()}
        try:
            observations = (*batch.inputs, *(f"code {file}" for file in batch.lines))
            states = dict(filter(None, map(self._input, observations)))
        except Doubt as doubt:
            return doubt
        for path in lines:
            with suppress(FileNotFoundError):  # Generated code can bear any file name.
                self._save_source(path)
        return self._store.save(Part(lines, states))

    def _lasting_input(self, observation: str) -> tuple[str, str] | None:
        """The input's name and state, or None if it was the run's own work."""
        word, _, target = observation.partition(" ")
        if word == "doubt":
            raise Doubt(target)
        if word == "variable":
            return observation, self._states.of(observation)
        if word in ("wrote", "made", "temporary", "forked") or self._is_passing(target):
            return None
        if word in ("absent", "present") and (target in self._run.made or target in self._above):
            return None  # A folder that is made where it is missing.
        if target.startswith(LIBRARIES) and (word != "read" and not target.endswith(".py")):
            return None  # The key has the installed packages.
        path = self._states.relative(target)
        name = f"{'present' if word == 'absent' else word} {path}"
        state = self._states.of(name)
        appeared_or_went = (
            (state != ABSENT) if word == "absent" else (word in ("present", "read") and state == ABSENT)
        )
        if appeared_or_went or any(
            self._is_new(file, listed=word == "listed") for file in self._states.files(name)
        ):
            raise Doubt(f"{path} changed while the cases ran")
        return name, state

    def _is_passing(self, path: str) -> bool:
        return not self._passing.isdisjoint(_path_and_parents(path))

    def _is_new(self, file: str, *, listed: bool) -> bool:
        """A folder's time changes with its bytecode, so the times of the names in it count."""
        with suppress(OSError, ValueError):
            if not Path(file).is_dir():
                return Path(file).stat().st_ctime_ns >= self._started
            if listed:
                return any(self._is_new(entry.path, listed=False) for entry in os.scandir(file))
        return False


def _path_and_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
