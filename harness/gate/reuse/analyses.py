"""The last run's analysis of each source file. Parsing a whole project takes longer than a small gate."""

import sys
from collections.abc import Mapping
from contextlib import suppress

import coverage

from harness.coverage.data import Executed
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.lines import FileCoverage
from harness.coverage.patch.source import analyse, project_at
from harness.gate.reuse.key import harness_files
from harness.gate.reuse.states import States
from harness.gate.reuse.store import Missing, Store, digest


def analyse_changed(checkout: Checkout, executed: Mapping[str, Executed]) -> dict[str, FileCoverage]:
    """`analyse`, for only the files whose text or lines are new."""
    store, states, config = Store(), States(checkout.root), project_at(checkout.root).coverage.config
    rules = (config.exclude_list, config.partial_list, config.partial_always_list)
    versions = (sys.version, coverage.__version__, [states.of(f"read {file}") for file in harness_files()])
    shelf = digest(ascii((checkout.first_commits(), rules, versions)).encode())
    keys = {
        path: digest(
            f"{shelf} {states.of(f'read {path}')} {ran.lines:x} {ran.arcs and sorted(ran.arcs)}".encode()
        )
        for path, ran in executed.items()
    }
    known: dict[str, FileCoverage] = {}
    for name in (earlier := store.names(shelf)):
        with suppress(Missing):
            known |= store.load(name, dict[str, FileCoverage], shelf)
    new = analyse(checkout.root, {path: executed[path] for path in keys if keys[path] not in known})
    files = {path: known[key] for path, key in keys.items() if key in known} | new
    if new:
        with suppress(OSError):
            saved = store.save({keys[path]: file for path, file in files.items()}, shelf)
            for name in set(earlier) - {saved}:
                store.remove(name, shelf)
    return files
