"""Standby ranks: spawned processes that do their imports before there is a job for them.

The server spawns them once a job has started, and owns them until it assigns one to a job, where it becomes
an ordinary rank. It kills those that are out of date or over the limit, and the rest die with it.
"""

import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace

from harness.launch import channel, processes
from harness.launch.devices import ranks_that_fit_memory
from harness.launch.libraries import LibraryServers, server_of
from harness.launch.messages import Context, ServerConfig, StartRank

_MAX_STANDBY = 16


@dataclass(frozen=True)
class _Standby:
    pid: int
    connection: socket.socket
    #: The rank that it was started for.
    request: StartRank

    def suits(self, request: StartRank) -> bool:
        return self.request.early == request.early and server_of(self.request) == server_of(request)


class StandbyRanks:
    """Assumes that the next jobs will use the same cards and ranks as the recent ones."""

    def __init__(self, config: ServerConfig, libraries: LibraryServers) -> None:
        self._config = config
        self._libraries = libraries
        self._idle: list[_Standby] = []
        #: `subprocess` reaps the process of a discarded Popen, which would lose its exit code.
        self._processes: dict[int, subprocess.Popen[bytes] | None] = {}

    def assign(self, context: Context, request: StartRank, end: socket.socket) -> int:
        """Connect a rank to `end`: the oldest matching standby, or else a new process."""
        if not request.may_fork:
            self._libraries.close()
        if request.fresh:  # One standby was out of date, so the others will be too.
            self._discard(len(self._idle))
        standby = next((each for each in self._idle if each.suits(request)), None)
        fresh = standby is None
        if standby is None:
            standby = self._spawn(context, request)
        else:
            self._idle.remove(standby)
        with standby.connection:
            channel.send(standby.connection, fresh, [end])
        return standby.pid

    def prepare(self, context: Context, ranks: list[StartRank]) -> None:
        """Have a standby for each of these ranks, as far as memory allows."""
        if self._config.start == "fork":
            return
        most = min(_MAX_STANDBY, ranks_that_fit_memory() // 4)
        missing = list(ranks[:most])
        for standby in self._idle:
            if request := next(filter(standby.suits, missing), None):
                missing.remove(request)
        self._discard(max(len(self._idle) + len(missing) - most, 0))
        self._idle += [self._spawn(context, request) for request in missing]

    def pids(self) -> list[int]:
        return list(self._processes)

    def forget(self, statuses: Mapping[int, int]) -> None:
        for pid in statuses.keys() & self._processes.keys():
            if process := self._processes.pop(pid):
                process.returncode = statuses[pid]
        self._idle = [standby for standby in self._idle if standby.pid not in statuses]

    def _spawn(self, context: Context, request: StartRank) -> _Standby:
        connection, far = channel.pair()
        process = None
        with far:
            if not (pid := self._libraries.fork(request, context, far)):
                context = replace(context, environment=context.environment | request.early)
                process = processes.start("harness.launch.worker", self._config, context, far)
                pid = process.pid
        self._processes[pid] = process
        return _Standby(pid, connection, request)

    def _discard(self, count: int) -> None:
        for standby in self._idle[:count]:
            os.kill(standby.pid, signal.SIGKILL)
            standby.connection.close()
        del self._idle[:count]
