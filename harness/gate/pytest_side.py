"""The gate's plugin inside pytest and each xdist worker: measure, and select the cases.

The gate loads it with ``-p``, and hands it a `GateConfig` through a folder. It leaves the selection and this
process's coverage there. If the gate is killed, so is this process, and the launcher then ends its ranks.
"""

import os
import re
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.compare.tolerances import matches
from harness.coverage.measuring import active
from harness.coverage.measuring.inputs import LIBRARIES
from harness.coverage.measuring.ranks import RankOutputs
from harness.coverage.measuring.tracing import Tracer, observed
from harness.coverage.parallel.nearest import name_parts
from harness.gate.protocol import FOLDER_VARIABLE, GateConfig, Place, Selection
from harness.gate.reuse.lookup import LOADED_IT
from harness.gate.reuse.steps import StepRecorder
from harness.launch.processes import die_with_parent
from harness.plugin.fixtures import BASE_COMMIT
from harness.report.summary import printable

_FIRST_FAILURE_LINES = 6


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    die_with_parent()
    folder = Path(os.environ[FOLDER_VARIABLE])
    gate, options = GateConfig.read(folder), early_config.known_args_namespace
    # A --cov in the project's addopts would take the tracer away, and could fail the run by its own limit.
    options.cov_source = []
    if gate.own is not None:
        options.file_or_dir = list(gate.own)
    early_config.pluginmanager.register(_Gate(folder, gate), "multigpu-gate")
    try:
        return (yield)
    except Exception as error:
        # pytest's error for a conftest.py that does not import has its path.
        Selection({}, broken={str(getattr(error, "path", "a conftest.py")): str(error)}).write(folder)
        raise


class _Gate:
    def __init__(self, folder: Path, gate: GateConfig) -> None:
        self._folder, self._gate = folder, gate
        self._broken: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        active.gate_outputs = RankOutputs(gate.scope, folder)
        self._tracer = Tracer(gate.scope)
        self._tracer.start()
        self._steps = StepRecorder(self._tracer, gate.data_places)
        self._has_failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Only the gate's own command line may leave cases out."""
        self._config = config
        config.pluginmanager.register(self._steps, "multigpu-steps")
        config.option.deselect = list(self._gate.deselected)
        config.option.lf = config.option.stepwise = False
        if self._gate.own is not None:
            config.args = list(self._gate.own)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        worker = getattr(session.config, "workerinput", {}).get("workerid", "main")
        self._file = self._folder / f"pytest-{worker}.json"
        self._file.touch()  # If it stays empty, the gate knows that this process's data is lost.

    def pytest_sessionfinish(self) -> None:
        self._steps.steps().write(self._file)
        self._tracer.save(self._file, self._folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """pytest explains failures when it ends. The first one is worth reading at once."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if report.failed and terminal and not self._has_failed and not hasattr(self._config, "workerinput"):
            self._has_failed = True
            message = getattr(report, "multigpu", {}).get("message", "")
            lines = [f"the gate will fail: {report.nodeid}", *message.splitlines()[:_FIRST_FAILURE_LINES]]
            terminal.write("\n".join(["", *map(printable, lines), ""]), red=True, flush=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            errors = re.findall(r"^E +(\w+(?:Error|Exception|Exit)\b.*)", report.longreprtext, re.MULTILINE)
            self._broken[report.nodeid] = errors[-1] if errors else report.longreprtext.strip()[:300]
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._skipped[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if bases := self._gate.bases:
            accepting = (base for base in bases if any(matches(item.nodeid, p) for p in base.accepted))
            base = next(accepting, bases[0])
            # An earlier commit has accepted its own results, and no further change.
            item.config.stash[BASE_COMMIT] = base if base is bases[0] else replace(base, accepted=())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        collected = list(items)
        yield
        kept = set(items)
        dropped = [item for item in collected if item not in kept and self._is_case(item)]
        hidden = _selected_by_command_line(config, dropped)
        for item in hidden:
            item.add_marker(pytest.mark.skip(reason="a conftest.py or a plugin deselected it"))
        cases = {item.nodeid: item for item in (*items, *hidden) if self._is_case(item)}
        share = self._gate.shard.share(list(cases))
        places = {
            id_: Place(str(cases[id_].path), (cases[id_].location[1] or 0) + 1) for id_ in sorted(share)
        }
        elsewhere, deselected = tuple(sorted(cases.keys() - share)), len(dropped) - len(hidden)
        wanted, loaded = share.difference(self._gate.settled), self._loaded()
        reused = self._reusable(loaded) & wanted - {item.nodeid for item in hidden}
        Selection(
            places, elsewhere, deselected, self._broken, self._skipped, tuple(sorted(reused)), loaded
        ).write(self._folder)
        wanted -= reused
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in wanted])
        items[:] = sorted((item for id_, item in cases.items() if id_ in wanted), key=self._urgency)

    def _loaded(self) -> tuple[str, ...]:
        self._tracer.cut()
        files = observed(self._tracer.batches, "code")
        own = (
            file for file in files if not file.startswith((*LIBRARIES, f"{Path(harness.__file__).parent}/"))
        )
        return tuple(sorted(file.removeprefix(f"{self._gate.root}/") for file in own))

    def _reusable(self, loaded: tuple[str, ...]) -> set[str]:
        offer = self._gate.offer
        fits = [set(loaded).issubset(then) for then in offer.loaded]
        return {case for case, position in offer.reusable.items() if fits[position]}

    def _urgency(self, item: pytest.Item) -> tuple[float, ...]:
        """First come the cases that ran the changed code, the quickest first, then those named like it."""
        nearness, seconds = self._gate.offer.stale.get(item.nodeid, (LOADED_IT, 0.0))
        if nearness < LOADED_IT:
            return nearness, seconds
        names = name_parts(item.nodeid)
        return LOADED_IT, -max((len(names & name_parts(path)) for path in self._gate.changed), default=0)

    def _is_case(self, item: pytest.Item) -> bool:
        built_in = item.path.is_relative_to(self._gate.cases_folder)
        return bool(item.get_closest_marker("multigpu")) and built_in == (self._gate.own is None)


def _selected_by_command_line(config: pytest.Config, items: list[pytest.Item]) -> list[pytest.Item]:
    """Those that pytest's own plugins for ``-k``, ``-m`` and ``--deselect`` keep."""
    plugins, kept = config.pluginmanager, list(items)
    stats = getattr(plugins.get_plugin("terminalreporter"), "stats", {})
    counted = list(stats.get("deselected", ()))
    for plugin in filter(None, map(plugins.get_plugin, ("main", "mark"))):
        plugin.pytest_collection_modifyitems(items=kept, config=config)
    if counted:
        stats["deselected"] = counted  # The terminal would count them twice.
    return kept
