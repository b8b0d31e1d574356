"""The results that one gate run may reuse, and those that it leaves for the next."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from os import fstat
from pathlib import Path

from harness.gate.measured import Measured
from harness.gate.protocol import Offer
from harness.gate.pytest_settings import PytestSettings
from harness.gate.reuse.dependencies import Doubt, Run
from harness.gate.reuse.keeping import Keeper
from harness.gate.reuse.key import run_key
from harness.gate.reuse.lookup import Hit, Lookup, Miss
from harness.gate.reuse.states import States
from harness.gate.reuse.store import Store
from harness.gate.snapshot import data_places
from harness.gate.target import Target
from harness.paddle.environment import cache_folder
from harness.parity.base_commit import BaseCommit
from harness.results import CaseResult, Results, merge

#: A few results are kept for each case, so that going back to a branch finds its own.
MAX_RESULTS_PER_CASE = 4


class ResultCache:
    def __init__(
        self,
        target: Target,
        settings: PytestSettings,
        arguments: Sequence[str],
        bases: Sequence[BaseCommit],
        outputs: Collection[Path],
        *,
        reuse: bool,
    ) -> None:
        with tempfile.TemporaryFile() as file:
            self._started = fstat(file.fileno()).st_ctime_ns  # Files get their times from a coarser clock.
        self.data_places = data_places(target.checkout, outputs)
        self._root, self._store = target.checkout.root, Store()
        states = States(self._root)
        self._key = run_key(target, settings, arguments, bases, states)
        self._lookup = Lookup(self._store, self._key, target, states)
        found = {case: self._lookup.find(case) for case in self._lookup.entries}
        self.hits = {case: hit for case, hit in found.items() if isinstance(hit, Hit) and reuse}
        self._misses = {case: miss for case, miss in found.items() if isinstance(miss, Miss)}
        self._changed = Counter[str]()
        self._doubts: dict[str, list[str]] = {}
        self._failure = ""

    def offer(self) -> Offer:
        loaded = list(dict.fromkeys(hit.loaded for hit in self.hits.values()))
        return Offer(
            {case: loaded.index(hit.loaded) for case, hit in self.hits.items()},
            tuple(loaded),
            {case: (miss.nearness, miss.seconds) for case, miss in self._misses.items()},
        )

    def update(
        self, measured: Measured, loaded: tuple[str, ...], own: Sequence[Path], *, sound: bool
    ) -> None:
        """Store what a pytest run found. One that is not `sound` only takes earlier results away."""
        cases = measured.results.cases
        self._changed.update(self._misses[case.id].changed for case in cases if case.id in self._misses)
        try:
            for case in cases:
                self._forget(case.id)
            if sound and (worth_keeping := list(filter(_is_expected, cases))):
                run = Run(measured)
                keeper = Keeper(
                    self._store, self._key, self._root, run, [*own, cache_folder()], self._started
                )
                for case in worth_keeping:
                    try:
                        with suppress(UnicodeEncodeError):  # The store takes no name that is not UTF-8.
                            keeper.keep(case, loaded)
                    except Doubt as doubt:
                        self._doubts.setdefault(str(doubt), []).append(case.id)
                self._store.prune()
        except OSError as error:
            self._failure = f"the results cannot be kept for reuse in {self._store.folder}: {error.strerror}"

    def with_reused(self, measured: Measured, cases: Sequence[str]) -> Measured:
        if not (hits := [self.hits[case] for case in cases]):
            return measured
        results = merge([measured.results, Results(tuple(hit.result for hit in hits))])
        processes = [*measured.processes, *(process for hit in hits for process in hit.processes)]
        return Measured(measured.target, results, processes)

    def notes(self) -> Iterator[str]:
        for changed, count in self._changed.most_common(3):
            yield f"{count} of the cases ran again after a change to {changed}"
        for doubt, cases in self._doubts.items():
            others = f" and {len(cases) - 1} more" if cases[1:] else ""
            yield f"the result of {cases[0]}{others} will not be reused: {doubt}"
        if self._failure:
            yield self._failure

    def _forget(self, case: str) -> None:
        """The new outcome takes the place of any from the same inputs, above all if it is a failure."""
        for age, (name, entry) in enumerate(self._lookup.entries.get(case, {}).items(), 1):
            if age >= MAX_RESULTS_PER_CASE or self._lookup.holds(entry):
                self._store.remove(name, self._key)


def _is_expected(case: CaseResult) -> bool:
    return case.outcome == "passed" or (case.outcome == "xfailed" and case.known_bug is not None)
