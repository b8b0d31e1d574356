"""The servers that a launcher uses.

For each job the pool looks for a running server whose imports suit it, and starts a supervisor and a server
if there is none. Launchers in other processes find the same server by its socket name. The pool keeps its
most recent servers alive by staying connected to their supervisors, and disconnects when it is closed.
"""

import hashlib
import itertools
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.errors import HarnessError, JobError
from harness.launch import channel, processes
from harness.launch.failures import tail
from harness.launch.messages import Accepted, Context, Declined, PreloadFailed, Request, ServerConfig
from harness.launch.preloading import early_variables

MAX_SERVERS = 3
#: Imports do not count against a job's timeout, but they must not hang for ever either.
PRELOAD_TIMEOUT = 600.0
#: How long to wait for killed processes to go. One that is stuck in a driver keeps its lease meanwhile.
CLEAN_UP_TIMEOUT = 30.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ServerHandle:
    """A server lives while any process holds a connection to its supervisor."""

    supervisor: socket.socket
    dispatch: socket.socket
    #: These two are set only in the launcher that started the server.
    log: IO[bytes] | None = None
    reaper: threading.Thread | None = None

    def output(self) -> str:
        return tail(self.log) if self.log and not self.log.closed else ""

    def close(self) -> None:
        for each in (self.supervisor, self.dispatch, self.log):
            if each:
                each.close()


@dataclass(frozen=True)
class Reservation:
    """The server will run exactly one job on this connection."""

    connection: socket.socket
    scratch: Path
    server: _ServerHandle


class Pool:
    def __init__(self, share: str, closed: socket.socket) -> None:
        self._share = share
        self._closed = closed
        self._lock = threading.Lock()
        #: By address, the most recently used last.
        self._servers: dict[str, _ServerHandle] = {}

    @contextmanager
    def reserve(self, config: ServerConfig, context: Context) -> Iterator[Reservation]:
        """Wait for a warm server that suits the job. On leaving, wait until nothing of the job is left."""
        for address in self._addresses(config, context):
            for _ in range(2):  # A server that has died leaves its address free for a new one.
                with ExitStack() as stack:
                    server, supervisor, connection, fresh = self._connect(address, config, context, stack)
                    reply = self._request(connection, Request(context, fresh))
                    _log.debug("%s server %s: %s", "new" if fresh else "running", address, reply)
                    if isinstance(reply, Accepted):
                        self._keep_only_recent(address)
                        stack.callback(_end_job, connection, supervisor, reply.scratch)
                        yield Reservation(connection, reply.scratch, server)
                        return
                    if reply is None:
                        channel.readable([supervisor], 1)  # Its supervisor is about to free the address.
                    output = server.output()
                    if reply != Declined():
                        self._drop(address, server)
                if isinstance(reply, PreloadFailed):
                    raise preload_error(reply.traceback)
                if fresh:
                    raise preload_error(output or "the server died")
                if reply is not None:
                    break

    def close(self) -> None:
        with self._lock:
            servers, self._servers = list(self._servers.values()), {}
        for server in servers:
            channel.close_writing(server.supervisor)
        for server in servers:
            gone = (
                channel.readable([server.supervisor], CLEAN_UP_TIMEOUT)
                and channel.receive(server.supervisor)[0]
            )
            if gone and server.reaper:
                server.reaper.join(CLEAN_UP_TIMEOUT)
            server.close()

    def _addresses(self, config: ServerConfig, context: Context) -> Iterator[str]:
        """The socket names to try, the most recently used first.

        Only a running server knows which files its imports read, so several servers can have the same prefix.
        """
        process = (sys.executable, os.geteuid(), _inherited_state())
        identity = (self._share, process, config, early_variables(context.environment))
        prefix = f"multigpu/server/{hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]}"
        with self._lock:
            known = [address for address in reversed(self._servers) if address.startswith(prefix)]
        yield from known
        yield from (address for n in itertools.count() if (address := f"{prefix}/{n}") not in known)

    def _connect(
        self, address: str, config: ServerConfig, context: Context, stack: ExitStack
    ) -> tuple[_ServerHandle, socket.socket, socket.socket, bool]:
        """Open a connection to the server at an address, starting one if there is none."""
        with self._lock:
            self._check_open()
            fresh = False
            if address not in self._servers:
                self._servers[address] = _join(address, config, context)
                fresh = self._servers[address].reaper is not None
            server = self._servers[address]
            # The job keeps the server alive with its own connection, in case the pool drops it.
            supervisor = stack.enter_context(channel.own(server.supervisor.dup()))
            connection, far = channel.pair()
            with far:
                channel.send_socket(server.dispatch, far)
            return server, supervisor, stack.enter_context(connection), fresh

    def _request(
        self, connection: socket.socket, request: Request
    ) -> Accepted | Declined | PreloadFailed | None:
        channel.send(connection, request)
        woken = channel.readable([connection, self._closed], PRELOAD_TIMEOUT)
        self._check_open()
        if not woken:
            return PreloadFailed(f"they did not end within {PRELOAD_TIMEOUT:g} s")
        reply: Accepted | Declined | PreloadFailed | None = channel.receive(connection)[0]
        return reply

    def _check_open(self) -> None:
        if self._closed.fileno() < 0 or channel.readable([self._closed], 0):
            raise HarnessError("the launcher is closed")

    def _keep_only_recent(self, address: str) -> None:
        with self._lock:
            if address in self._servers:
                self._servers[address] = self._servers.pop(address)
            for old in list(self._servers)[:-MAX_SERVERS]:
                self._servers.pop(old).close()

    def _drop(self, address: str, server: _ServerHandle) -> None:
        with self._lock:
            if self._servers.get(address) is server:
                self._servers.pop(address).close()


def _inherited_state() -> object:
    """What a server passes on to its ranks from the moment of its start: cores, umask and resource limits."""
    umask = [
        line for line in Path("/proc/self/status").read_bytes().splitlines() if line.startswith(b"Umask")
    ]
    return sorted(os.sched_getaffinity(0)), umask, Path("/proc/self/limits").read_bytes()


def preload_error(text: str) -> JobError:
    cause = text.strip().splitlines()[-1]
    message = (
        f"the imports that ranks need failed: {cause}\n{text.rstrip()}\nRun `multigpu doctor` for a remedy."
    )
    return JobError(message, summary=cause)


def _join(address: str, config: ServerConfig, context: Context) -> _ServerHandle:
    while True:
        if listener := channel.listen(address):
            with listener:
                return _start_server(listener, channel.connect(address), config, context)
        try:
            supervisor = channel.connect(address)
        except ConnectionRefusedError:
            continue  # Its holder has just gone, or is about to listen.
        if not channel.is_same_user(supervisor):
            supervisor.close()
            raise HarnessError(f"another user holds the address of this run's server (@{address})")
        if dispatch := channel.receive(supervisor)[1]:
            return _ServerHandle(supervisor, dispatch[0])
        supervisor.close()


def _start_server(
    listener: socket.socket, supervisor: socket.socket, config: ServerConfig, context: Context
) -> _ServerHandle:
    """Start a supervisor and its server. The launcher connects first, so its death is always noticed."""
    with ExitStack() as on_failure:
        on_failure.enter_context(supervisor)
        log = on_failure.enter_context(tempfile.TemporaryFile("a+b"))
        process = processes.start("harness.launch.supervisor", config, context, listener, log)
        listener.close()
        reaper = threading.Thread(target=process.wait, name="multigpu-reaper", daemon=True)
        reaper.start()
        if not (dispatch := channel.receive(supervisor)[1]):
            raise preload_error(tail(log) or f"{sys.executable} did not start")
        on_failure.pop_all()
    return _ServerHandle(supervisor, dispatch[0], log, reaper)


def _end_job(connection: socket.socket, supervisor: socket.socket, scratch: Path) -> None:
    """End the job. The server closes the connection once the job's processes and files are gone."""
    channel.close_writing(connection)
    while channel.readable([connection], CLEAN_UP_TIMEOUT) and channel.receive(connection)[0] is not None:
        pass
    if scratch.exists():  # The server died, so wait for its supervisor to clean up.
        channel.readable([supervisor], CLEAN_UP_TIMEOUT)
