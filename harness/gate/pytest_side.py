"""The gate's side inside pytest and each xdist worker: measure, and select the cases."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from harness.coverage.measuring import active
from harness.coverage.measuring.ranks import RankOutputs
from harness.coverage.measuring.tracing import Tracer
from harness.gate.protocol import FOLDER_VARIABLE, GateConfig, Place, Selection
from harness.plugin.fixtures import BASE_COMMIT


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    # A --cov in the project's addopts would take the tracer away, and could fail the run by its own limit.
    early_config.known_args_namespace.cov_source = []
    early_config.pluginmanager.register(_Gate(Path(os.environ[FOLDER_VARIABLE])), "multigpu-gate")
    return (yield)


class _Gate:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = GateConfig.read(folder)
        active.gate_outputs = RankOutputs(self._config.scope, folder)
        self._tracer = Tracer(self._config.scope)
        self._tracer.start()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._config.base:
            session.config.stash[BASE_COMMIT] = self._config.base
        worker = getattr(session.config, "workerinput", {}).get("workerid", "main")
        self._file = self._folder / f"pytest-{worker}.json"
        self._file.touch()  # If it stays empty, the gate knows that this process's data is lost.

    def pytest_sessionfinish(self) -> None:
        self._tracer.save(self._file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        gate, ours = self._config, self._config.cases_folder
        cases = {
            i.nodeid: i
            for i in items
            if i.get_closest_marker("multigpu") and i.path.is_relative_to(ours) == gate.builtin
        }
        share = gate.shard.share(list(cases))
        places = {
            id_: Place(str(cases[id_].path), (cases[id_].location[1] or 0) + 1) for id_ in sorted(share)
        }
        Selection(places, tuple(sorted(cases.keys() - share))).write(self._folder)
        wanted = share.difference(gate.settled)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in wanted])
        items[:] = [item for item in items if item.nodeid in wanted]
