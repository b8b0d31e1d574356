"""Inside pytest: note where each case begins and ends, and what no `Watch` can see of it.

Python does not report the files that native code opens. The kernel does, through inotify, but not who opened
them. So a case depends on each data file of the checkout that anyone read while it ran.
"""

import select
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

import pytest
from inotify_simple import INotify, flags

from harness.coverage.measuring.tracing import Tracer
from harness.gate.protocol import Step, Steps
from harness.parity.identity import identify
from harness.plugin.outcomes import CASE
from harness.plugin.run_time_fixtures import all_fixtures

_READ = flags.ACCESS | flags.CLOSE_NOWRITE
#: Waking for each event would cost more than reading them.
_BATCH_SECONDS = 0.01


class StepRecorder:
    """A pytest plugin."""

    def __init__(self, tracer: Tracer, data_places: Sequence[str]) -> None:
        self._tracer = tracer
        self._steps: list[Step] = []
        self._named: list[str] = []
        self._temporary: tuple[str, ...] = ()
        self._opened: _OpenedFiles | None = None
        try:
            self._opened = _OpenedFiles(data_places)
        except OSError as error:
            tracer.note("doubt", f"inotify cannot watch the checkout's data files ({error.strerror})")

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._opened and session.config.pluginmanager.has_plugin("dsession"):
            self._opened.stop()  # xdist's controller runs no case.
            self._opened = None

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
        opened = self._opened.take() if self._opened else ()
        if opened is None:
            self._tracer.note("doubt", "more of the checkout's files were opened than inotify could report")
        named, self._named = tuple(self._named), []
        return Step(case, self._tracer.cut(), opened or (), named, leaves_state)


class _OpenedFiles:
    """A thread empties the kernel's short queue for as long as the process lives."""

    def __init__(self, places: Sequence[str]) -> None:
        self._inotify, self._lock = INotify(), threading.Lock()
        self._places = {
            self._inotify.add_watch(place, _READ | flags.OPEN | flags.MODIFY): place for place in places
        }
        self._masks: dict[tuple[int, str], int] = defaultdict(int)
        threading.Thread(target=self._keep_up, name="multigpu-inotify", daemon=True).start()

    def take(self) -> tuple[str, ...] | None:
        """The data files that were read since the last call, or None if the kernel has dropped some."""
        self._collect()
        with self._lock:
            masks, self._masks = self._masks, defaultdict(int)
        if any(mask & flags.Q_OVERFLOW for mask in masks.values()):
            return None
        read = (
            key
            for key, mask in masks.items()
            if mask & _READ or (mask & flags.OPEN and not mask & flags.MODIFY)
        )
        return tuple(str(path) for watch, name in read if (path := Path(self._places[watch], name)).is_file())

    def stop(self) -> None:
        for watch in self._places:
            with suppress(OSError):  # Its folder may be gone.
                self._inotify.rm_watch(watch)

    def _keep_up(self) -> None:
        sys.settrace(None)  # Measuring this thread would only slow it.
        poller = select.poll()
        poller.register(self._inotify, select.POLLIN)
        while poller.poll():
            self._collect()
            time.sleep(_BATCH_SECONDS)

    def _collect(self) -> None:
        folder = int(flags.ISDIR)
        with self._lock:
            for event in self._inotify.read(timeout=0):
                if not event.mask & folder and not event.name.endswith(".py"):
                    self._masks[event.wd, event.name] |= event.mask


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
