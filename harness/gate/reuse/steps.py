"""Inside pytest: note where each case begins and ends, and what no `Watch` can see of it.

Python does not report the files that native code opens. The kernel does, through inotify, but not who opened
them. So a case depends on each data file of the checkout that anyone read while it ran.
"""

import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import pytest
from inotify_simple import INotify, flags

from harness.coverage.measuring.tracing import Tracer
from harness.gate.protocol import Step, Steps
from harness.parity.identity import identify
from harness.plugin.outcomes import CASE
from harness.plugin.run_time_fixtures import all_fixtures

_READ = flags.ACCESS | flags.CLOSE_NOWRITE


class StepRecorder:
    """A pytest plugin."""

    def __init__(self, tracer: Tracer, data_places: Sequence[str]) -> None:
        self._tracer = tracer
        self._steps: list[Step] = []
        self._named: list[str] = []
        self._temporary: tuple[str, ...] = ()
        self._inotify: INotify | None = None
        try:
            self._inotify = inotify = INotify()
            mask = _READ | flags.OPEN | flags.MODIFY
            self._places = {inotify.add_watch(place, mask): place for place in data_places}
        except OSError as error:
            self._inotify = None
            tracer.note("doubt", f"inotify cannot watch the checkout's data files ({error.strerror})")

    def steps(self) -> Steps:
        collection, *cases = self._steps or [self._step("")]
        return Steps(collection, tuple(cases), self._temporary)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not self._steps:
            self._steps.append(self._step(""))
        before = _shared_state(item)
        try:
            return (yield)
        finally:
            self._tracer.check_still_tracing()
            self._steps.append(self._step(item.nodeid, leaves_state=not _shared_state(item) <= before))
            # Asking pytest for this folder would create it.
            if base := getattr(getattr(item.config, "_tmp_path_factory", None), "_basetemp", None):
                self._temporary = (str(base.parent if hasattr(item.config, "workerinput") else base),)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            for job in item.stash[CASE].admitted if CASE in item.stash else ():
                if identity := identify(job):
                    self._named += identity.files

    def _step(self, case: str, *, leaves_state: bool = False) -> Step:
        opened, named, self._named = tuple(self._opened()), tuple(self._named), []
        return Step(case, self._tracer.cut(), opened, named, leaves_state)

    def _opened(self) -> Iterator[str]:
        masks: dict[str, int] = defaultdict(int)
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            if event.mask & flags.Q_OVERFLOW:
                self._tracer.note(
                    "doubt", "more of the checkout's files were opened than inotify could report"
                )
            elif not event.mask & flags.ISDIR and not event.name.endswith(".py"):
                masks[os.path.normpath(f"{self._places[event.wd]}/{event.name}")] |= event.mask
        for path, mask in masks.items():
            if (mask & _READ or (mask & flags.OPEN and not mask & flags.MODIFY)) and Path(path).is_file():
                yield path


def _shared_state(item: pytest.Item) -> set[tuple[str, int, int]]:
    """Enough of the test module's variables and the wider fixtures to see that a case has added to them."""
    fixtures = all_fixtures(item) if isinstance(item, pytest.Function) else ()
    alive = {
        each.argname: each.cached_result[0] for named in fixtures for each in named if each.cached_result
    }
    filled = {f"fixture {name}": value for name, value in alive.items() if _length(value)}
    variables = vars(getattr(item, "module", item)) | filled
    return {(name, id(value), _length(value)) for name, value in variables.items()}


def _length(value: object) -> int:
    return len(value) if isinstance(value, dict | list | set) else 0
