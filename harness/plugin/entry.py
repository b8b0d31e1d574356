"""The hooks and fixtures that every pytest run loads, as ``pytest_multigpu.entry``.

This module and the two that it needs import the rest of the harness only once a test turns out to be a case.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .options import add_options, read_options
from .run_time_fixtures import all_fixtures

if TYPE_CHECKING:
    from harness.parity import ParityResult
    from harness.results import Results


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "multigpu(gpu_only=reason): a distributed case; gpu_only declares that it is skipped on CPU",
    )
    config.addinivalue_line("markers", "multigpu_known_bug(id, symptom): written as harness.known_bug")
    if debug := read_options(config).debug:
        from harness import log

        log.start(debug)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Collector(config), "multigpu-collector")


@pytest.fixture
def launch(request: pytest.FixtureRequest) -> Callable[..., list[Any]]:
    """``launch(job, layout, *, timeout=None)``: run ``job(rank)`` on every rank, and return their results."""
    from harness.plugin.fixtures import launch_for

    return launch_for(request.node)


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Callable[..., ParityResult]:
    """``parity(job, layout, *, baseline=None, tolerances=None, timeout=None, follow=True, workarounds=())``

    Run ``job(rank)`` under the layout and on one card, and raise ParityError unless they record the same.
    """
    from harness.plugin.fixtures import parity_for

    return parity_for(request.node)


def pytest_itemcollected(item: pytest.Item) -> None:
    """A case is a test with the marker. A known bug, or one of our fixtures, implies the marker."""
    fixtures = all_fixtures(item) if isinstance(item, pytest.Function) else ()
    if item.get_closest_marker("multigpu_known_bug") or any(map(_reaches_our_fixture, fixtures)):
        item.add_marker("multigpu")


def _reaches_our_fixture(definitions: Sequence[pytest.FixtureDef[Any]]) -> bool:
    """A project's fixture of the same name hides ours, unless it requests ours in turn."""
    used = next((d for d in reversed(definitions) if d.argname not in d.argnames), definitions[0])
    return used.func.__module__ == __name__


def _other_harness() -> str | None:
    """Where the name `harness` leads, if not to this package."""
    spec = find_spec("harness")
    ours = spec and spec.origin and Path(spec.origin).parent.samefile(Path(__file__).parents[1])
    return None if ours else str(spec and spec.origin)


def _require_our_harness() -> None:
    if other := _other_harness():
        pytest.fail(
            f"pytest-multigpu's package is named `harness`, and here that name imports {other}: "
            "rename that one, or run the cases from a folder where it is not on sys.path",
            pytrace=False,
        )


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("multigpu"):
        _require_our_harness()
        from harness.plugin.outcomes import skip_if_gpu_only

        skip_if_gpu_only(item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if item.get_closest_marker("multigpu") and not _other_harness():
        from harness.plugin.outcomes import annotate

        annotate(item, call, report)
    return report


class _Collector:
    """Gathers the cases' reports, from xdist's workers too, and ends the run with the summary."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.reports: dict[str, list[pytest.TestReport | pytest.CollectReport]] = {}
        self.results: Results | None = None
        self.error = ""

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        # A file that is skipped or broken as a whole has no markers to read, but its cases did not run.
        if not report.passed:
            path = self.config.rootpath / report.fspath
            if path.is_file() and b"multigpu" in path.read_bytes():
                self.reports[report.nodeid] = [report]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "multigpu") or report.nodeid in self.reports:
            self.reports.setdefault(report.nodeid, []).append(report)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        # Whoever names a report folder will read it, so an earlier run's report must not stay there.
        wanted = self.reports or self.config.getoption("multigpu_report")
        dry_run = self.config.option.collectonly or self.config.getoption("setuponly", False)
        if wanted and not dry_run and not _other_harness():
            from harness.errors import HarnessError
            from harness.plugin.session_end import write_reports

            try:
                self.results = write_reports(self.config, self.reports, int(exitstatus))
            except (HarnessError, OSError) as error:
                self.error = f"multigpu wrote no report: {error}"
                session.exitstatus = pytest.ExitCode.INTERRUPTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.error:
            terminalreporter.line(self.error, red=True)
        if self.results and self.results.cases:
            from harness.plugin.session_end import print_summary

            print_summary(terminalreporter, self.results)
