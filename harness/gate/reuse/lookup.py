"""Which stored results still hold, and how near each of the others comes to what has changed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from harness.coverage.data import Executed
from harness.coverage.measuring.tracing import Batch, Traced
from harness.gate.measured import Process
from harness.gate.reuse.entries import Entry, Part
from harness.gate.reuse.source_edits import SourceEdit
from harness.gate.reuse.states import States
from harness.gate.reuse.store import Missing, Store
from harness.gate.target import Target
from harness.results import CaseResult

#: How near a part comes to an edit. The cases run in this order.
RAN_IT, RAN_ITS_FILE, LOADED_IT, UNAFFECTED = range(4)


@dataclass(frozen=True)
class _Checked:
    nearness: int
    #: The input that has changed, or else the part's lines as they are numbered now.
    changed: str = ""
    batch: Batch | None = None


@dataclass(frozen=True)
class Hit:
    result: CaseResult
    processes: list[Process]
    loaded: tuple[str, ...]


@dataclass(frozen=True)
class Miss:
    nearness: int
    seconds: float
    changed: str


class Lookup:
    def __init__(self, store: Store, key: str, target: Target, states: States) -> None:
        self._store, self._states = store, states
        #: Only some patches have these traced, so an earlier run may have loaded one without its lines.
        self._traced_now = target.parallel_files.difference(target.files)
        self._check, self._edit = cache(self._check_part), cache(self._source_edit)
        self._loaded = cache(lambda name: store.load(name, tuple[str, ...]))
        #: By case and name, the newest first.
        self.entries: dict[str, dict[str, Entry]] = defaultdict(dict)
        for name, entry in sorted(self._read_entries(key), key=lambda each: -each[1].time):
            self.entries[entry.case][name] = entry

    def holds(self, entry: Entry) -> bool:
        return all(self._check(part).batch for part in (*entry.own_parts, *entry.others))

    def find(self, case: str) -> Hit | Miss:
        entries = list(self.entries[case].values())
        for entry in filter(self.holds, entries):
            with suppress(Missing):
                return self._restore(entry)
        parts = map(self._check, (*entries[0].own_parts, *entries[0].others))
        nearest = min(parts, key=lambda checked: checked.nearness)
        return Miss(nearest.nearness, entries[0].seconds, nearest.changed or "the cache")

    def _read_entries(self, key: str) -> Iterator[tuple[str, Entry]]:
        for name in self._store.names(key):
            with suppress(Missing):
                if (entry := self._store.load(name, Entry, key)).key == key:
                    yield name, entry

    def _restore(self, entry: Entry) -> Hit:
        def traced(parts: tuple[str, ...]) -> list[Traced]:
            return [Traced(tuple(filter(None, (self._check(part).batch for part in parts))), {})]

        case = replace(self._store.load(entry.result, CaseResult), reused=True)
        jobs = zip(case.jobs, entry.jobs, strict=True)
        processes = [Process(f"the {job.layout} job", traced(parts), case, job) for job, parts in jobs]
        return Hit(case, [*processes, Process(case.id, traced(entry.test))], self._loaded(entry.loaded))

    def _check_part(self, name: str) -> _Checked:
        try:
            return self._compare(self._store.load(name, Part))
        except Missing:
            return _Checked(LOADED_IT, "the cache")

    def _compare(self, part: Part) -> _Checked:
        lines, changes = dict(part.lines), []
        for name, state in part.states.items():
            if self._states.of(name) == state:
                continue
            word, _, path = name.partition(" ")
            if word != "code" or path not in lines:
                changes.append(_Checked(LOADED_IT if word in ("code", "module") else RAN_IT, path))
            elif (renumbered := (edit := self._edit(path, state)).renumber(lines[path])) is not None:
                lines[path] = renumbered
            else:
                ran = Executed.decode(lines[path]).numbers()
                nearness = (
                    RAN_IT if ran & edit.changed else RAN_ITS_FILE if ran & edit.in_functions else LOADED_IT
                )
                changes.append(_Checked(nearness, path))
        untraced = (path for path in self._traced_now if f"code {path}" in part.states and path not in lines)
        changes += [_Checked(LOADED_IT, path) for path in untraced]
        if changes:
            return min(changes, key=lambda checked: checked.nearness)
        root = self._states.root
        return _Checked(UNAFFECTED, batch=Batch({f"{root}/{path}": text for path, text in lines.items()}))

    def _source_edit(self, path: str, before: str) -> SourceEdit:
        try:
            return SourceEdit.between(self._store.read(before), (self._states.root / path).read_bytes())
        except OSError:
            return SourceEdit(changes_import=True)
