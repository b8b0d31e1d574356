"""One pytest process of the gate.

The gate starts it and waits for it. If the gate is told to stop meanwhile, it kills pytest. The xdist workers
die with pytest, and each supervisor then ends its ranks and removes its files. The gate waits until all of
them have gone, and kills any that stays.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from harness.errors import HarnessError

# `-m pytest` would put the working folder ahead of the checkout.
_PYTEST = "import sys; sys.path = list(filter(None, sys.path)); import pytest; sys.exit(pytest.main())"
#: Tests have no use for these, and the ends of their logs are published.
_TOKENS = ("GH_TOKEN", "GITHUB_TOKEN", "CODECOV_TOKEN")
_CLEANUP_SECONDS = 5


def run_pytest(
    arguments: Sequence[str], folder: Path, import_path: Sequence[Path], variables: Mapping[str, str]
) -> int:
    """Its exit status, as a shell gives it."""
    environment = {name: value for name, value in os.environ.items() if name not in _TOKENS}
    path = [*map(str, import_path), *filter(None, [environment.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(path), **variables}
    with subprocess.Popen(
        [sys.executable, "-c", _PYTEST, *arguments], cwd=folder, env=environment
    ) as process:
        try:
            status = process.wait()
        except BaseException:
            _end_process_tree(process)
            raise
    return status if status >= 0 else 128 - status


@contextmanager
def signals_as_errors() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP raise HarnessError, so that the gate cleans up and writes its verdict."""

    def stop(number: int, _: object) -> NoReturn:
        raise HarnessError(f"the gate was stopped by {signal.Signals(number).name} before it had a verdict")

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _end_process_tree(process: subprocess.Popen[bytes]) -> None:
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    deadline = time.monotonic() + _CLEANUP_SECONDS
    # psutil.wait_procs would wait for zombies too, which nothing reaps in some containers.
    while (descendants := list(filter(is_running, descendants))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
