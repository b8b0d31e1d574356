"""The process of one rank.

The server forks it, or spawns it ahead of the job. It reports that it is ready, receives its assignment, and
runs the job inside the hooks' contexts. It owns its log and its result file. After reporting the outcome it
waits for the server to kill it, because its peers may still need a store or a socket that it hosts.
"""

import faulthandler
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from harness.launch import channel, messages, processes, serialisation
from harness.launch.hooks import Hook, RankSpec
from harness.launch.messages import (
    Assignment,
    Diagnostics,
    Frame,
    NeedsInterpreter,
    PreloadFailed,
    Raised,
    ServerConfig,
)
from harness.launch.preloading import Preloaded, preload, warm_hooks
from harness.launch.stacks import DUMP_SIGNAL, is_internal

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit|ncclRemoteError"
    r"|Socket closed|TCP (send|receive) error"
)


def main(config: ServerConfig, server_number: int) -> None:
    """A spawned rank that is a new interpreter."""
    processes.die_with_parent()
    processes.adopt_orphans()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    server = channel.own(socket.socket(fileno=server_number))
    preloaded: Preloaded | PreloadFailed
    try:
        preloaded = preload(partial(warm_hooks, config))
    except BaseException:
        preloaded = PreloadFailed(traceback.format_exc())
    await_job(preloaded, server)


def await_job(preloaded: Preloaded | PreloadFailed | NeedsInterpreter, server: socket.socket) -> NoReturn:
    """Wait for the server to pass on a job's channel. Run the job, unless the imports do not suit it."""
    with server:
        fresh, (connection,) = channel.receive(server)
    processes.die_with_parent()  # A rank that a library server forked has been adopted by now.
    if isinstance(preloaded, NeedsInterpreter):
        channel.send(connection, preloaded)
        _wait_for_kill()
    if isinstance(preloaded, PreloadFailed):
        channel.send(connection, preloaded if fresh else messages.Declined())
        _wait_for_kill()
    if not fresh:
        channel.send(connection, messages.ContextRequest())
        if mismatch := preloaded.mismatch(channel.receive(connection)[0]):
            channel.send(connection, mismatch)
            _wait_for_kill()
    run_rank(preloaded, connection)


def run_rank(preloaded: Preloaded, connection: socket.socket) -> NoReturn:
    processes.die_with_parent()
    processes.adopt_orphans()
    channel.send(connection, messages.Ready(os.getpid()))
    assignment, _ = channel.receive(connection)
    if assignment is None:
        os._exit(1)
    _Worker(preloaded.hooks, connection).run(preloaded, assignment)
    _wait_for_kill()


def _wait_for_kill() -> NoReturn:
    while True:
        with suppress(BaseException):
            signal.pause()


class _Worker:
    """The main thread runs the job. A second thread sends its stack when the launcher is about to kill it."""

    def __init__(self, hooks: list[Hook], connection: socket.socket) -> None:
        self._hooks = hooks
        self._line = connection
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._diagnosing = threading.Lock()

    def run(self, preloaded: Preloaded, assignment: Assignment) -> None:
        spec = assignment.spec
        raised: BaseException | None = None
        diagnostics: list[Diagnostics] = []
        try:
            _enter_job(preloaded, assignment)
            threading.Thread(target=self._await_termination, name="multigpu", daemon=True).start()
            with ExitStack() as contexts:
                for hook in self._hooks:
                    contexts.enter_context(hook.around(spec))
                try:
                    self._work(spec)
                except BaseException as error:
                    # Leaving the contexts disconnects the peers, and their errors must not arrive first.
                    diagnostics += self._fail(raised := error)
                    raise
        except BaseException as error:
            if error is not raised:
                diagnostics += self._fail(raised := error)
        for message in [messages.Finished()] if raised is None else diagnostics:
            self._send(message)

    def _fail(self, error: BaseException) -> list[Diagnostics]:
        """Report an error, and collect the diagnostics unless that has been done.

        The launcher ends a rank once it has its diagnostics. So this thread claims them before it reports,
        or the other one could send them while a hook is still about to raise.
        """
        claimed = self._diagnosing.acquire(blocking=False)
        self._report(error)
        return [Diagnostics(self._diagnostics())] if claimed else []

    def _work(self, spec: RankSpec) -> None:
        try:
            result = serialisation.unpack_job(messages.job_file(spec).read_bytes())(spec)
        finally:
            if os.getpid() != self._pid:  # A child that the job forked has returned from it.
                processes.flush_output()
                os._exit(0 if sys.exc_info()[0] is None else 1)
        try:
            packed = serialisation.pack(result)
        except Exception as error:
            raise TypeError(f"the job's result cannot be sent back ({error}); return plain data") from None
        messages.result_file(spec).write_bytes(packed)

    def _report(self, error: BaseException) -> None:
        when = time.monotonic()
        described = traceback.TracebackException.from_exception(error)
        _drop_internal_frames(described)
        text = "".join(described.format())
        with suppress(OSError):
            processes.flush_output()
            os.write(2, text.encode(errors="backslashreplace"))
        try:
            packed = serialisation.pack(error)
        except Exception:
            packed = None
        summary = f"{type(error).__name__}: {described}".removesuffix(": ")
        if any(hook.is_skip(error) for hook in self._hooks):
            self._send(Raised(when, summary, text, packed, "skip"))
        else:
            lost = any(isinstance(e, ConnectionError) for e in _causes(error)) or _LOST_PEER.search(summary)
            self._send(Raised(when, summary, text, packed, "lost peer" if lost else "error"))

    def _await_termination(self) -> None:
        with suppress(OSError):
            if channel.receive(self._line)[0] is None:
                return
            top = sys._current_frames()[threading.main_thread().ident or 0]
            frames = [Frame(f.f_code.co_filename, n, f.f_code.co_name) for f, n in traceback.walk_stack(top)]
            if self._diagnosing.acquire(blocking=False):
                self._send(Diagnostics(self._diagnostics(), tuple(reversed(frames))))

    def _diagnostics(self) -> str:
        diagnostics = []
        for hook in self._hooks:
            try:
                diagnostics.append(hook.diagnostics())
            except Exception as error:
                diagnostics.append(f"{type(hook).__name__}.diagnostics raised {error!r}")
        return "\n".join(filter(None, diagnostics))

    def _send(self, message: object) -> None:
        processes.flush_output()
        with self._sending:
            channel.send(self._line, message)


def _enter_job(preloaded: Preloaded, assignment: Assignment) -> None:
    """Switch to the job's log and context, and reset the state that a new process would not have."""
    processes.flush_output()
    log = os.open(messages.log_file(assignment.spec), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if sys.__stdout__:
        sys.__stdout__.reconfigure(line_buffering=True)  # What was printed must survive a crash.
    stacks = os.open(messages.stack_file(assignment.spec), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_SIGNAL, stacks, chain=True)
    preloaded.enter(assignment.context, assignment.environment)
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):  # `random` reseeds itself after a fork.
        numpy_random.seed()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):  # Causes can form a loop.
        if error is not None:
            yield error
            error = error.__cause__


def _drop_internal_frames(described: traceback.TracebackException | None) -> None:
    if described is not None:
        described.stack[:] = [frame for frame in described.stack if not is_internal(frame.filename)]
        _drop_internal_frames(described.__cause__)
        _drop_internal_frames(described.__context__)
