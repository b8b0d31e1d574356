"""Starting child processes, and killing whole process trees.

The supervisor, the server and each rank are subreapers: a descendant that loses its parent becomes their
child, however it has detached itself. So killing children until none is left ends the whole tree.
"""

import ctypes
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

from harness.launch import channel
from harness.launch.messages import Context, ServerConfig

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHARED_MEMORY = Path("/dev/shm")
_TRACKER_GRACE = 0.5
_BEGAN = time.time() - 1  # The time stamps of files are coarse.
_libc = ctypes.CDLL(None)

#: The path is set first, so that even the harness is the one that the launching process uses.
_BOOT = """\
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {module} import main  # multigpu
main(pickle.load(sys.stdin.buffer), int(sys.argv.pop()))"""


def start(
    module: str, config: ServerConfig, context: Context, end: socket.socket, log: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Run a module's ``main(config, socket number)`` in a new interpreter, in a session of its own."""
    with tempfile.TemporaryFile() as arguments:
        pickle.dump(context.path, arguments)
        pickle.dump(config, arguments)
        arguments.seek(0)
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT.format(module=module), str(end.fileno())],
            stdin=arguments,
            stdout=log,
            stderr=log,
            cwd=context.cwd,
            env=context.environment,
            pass_fds=[end.fileno()],
            start_new_session=True,
        )


def fork(main: Callable[[socket.socket], object], end: socket.socket) -> int:
    """Run `main` in a forked child, which keeps no socket of ours but `end`."""
    flush_output()
    number = os.dup(end.fileno())
    if pid := os.fork():
        os.close(number)
        return pid
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        main(channel.own(socket.socket(fileno=number)))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        flush_output()
        os._exit(1)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # A job may have closed or replaced them.
            stream.flush()  # type: ignore[union-attr]
    _libc.fflush(None)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


class Signals:
    """A socket that becomes readable when one of the signals arrives."""

    def __init__(self, *numbers: int) -> None:
        self.reader, self._writer = channel.pair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def reap() -> dict[int, int]:
    """The status of each child that has ended."""
    statuses = {}
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            statuses[ended.si_pid] = _collect(ended.si_pid)
    return statuses


def children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()  # The usual case, which needs no walk over every process of the machine.
    me = str(os.getpid()).encode()
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())  # noqa: PTH208
    return {pid for pid in pids if _read_proc(pid, "stat").rpartition(b")")[2].split()[1:2] == [me]}


def end_children(keep: Collection[int] = ()) -> None:
    """Kill every child but those to keep, then the orphans that this leaves, and so on."""
    while targets := children().difference(keep):
        # multiprocessing's tracker removes the shared memory of its dead users, so it goes last.
        trackers = {
            pid for pid in targets if b"multiprocessing.resource_tracker" in _read_proc(pid, "cmdline")
        }
        if trackers == targets:
            _let_finish(trackers)
        else:
            targets -= trackers
        for pid in targets:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # It became another user, as through sudo.
                keep = {*keep, pid}
        for pid in targets.difference(keep):
            _collect(pid)


def _let_finish(pids: set[int]) -> None:
    deadline = time.monotonic() + _TRACKER_GRACE
    for pid in pids:
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)  # No wait for one child takes a timeout.


def _collect(pid: int) -> int:
    """Wait for a child to end, remove the files that it named after itself, and return its status.

    Data loaders call theirs NAME_PID_... The child is reaped last, so that if this process is killed
    meanwhile, the next ancestor inherits the work.
    """
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    for file in _SHARED_MEMORY.glob(f"*_{pid}_*"):
        with suppress(OSError):
            status = file.lstat()
            ours = status.st_uid == os.geteuid() and status.st_ctime >= _BEGAN
            if ours and re.match(rf"[A-Za-z]+_{pid}_", file.name):
                file.unlink()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _read_proc(pid: int, topic: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{topic}", "rb", buffering=0) as file:  # noqa: PTH123 - Path is slower
            return file.read(4096)
    except OSError:
        return b""
