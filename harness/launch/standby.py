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
from harness.launch.messages import Context, ServerConfig, StartRank

_MAX_STANDBY = 16


@dataclass(frozen=True)
class _Standby:
    process: subprocess.Popen[bytes]
    connection: socket.socket
    early: dict[str, str]


class StandbyRanks:
    """Assumes that the next jobs will use the same cards and ranks as the recent ones."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._idle: list[_Standby] = []
        #: `subprocess` reaps the process of a discarded Popen, which would lose its exit code.
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def assign(self, context: Context, request: StartRank, end: socket.socket) -> int:
        """Connect a rank to `end`: the oldest matching standby, or else a new process."""
        if request.fresh:  # One standby was out of date, so the others will be too.
            self._discard(len(self._idle))
        standby = next((each for each in self._idle if each.early == request.early), None)
        fresh = standby is None
        if standby is None:
            standby = self._spawn(context, request.early)
        else:
            self._idle.remove(standby)
        with standby.connection:
            channel.send(standby.connection, fresh, [end])
        return standby.process.pid

    def prepare(self, context: Context, ranks: list[dict[str, str]]) -> None:
        """Have a standby for each of these ranks, as far as memory allows."""
        if self._config.start == "fork":
            return
        most = min(_MAX_STANDBY, ranks_that_fit_memory() // 4)
        missing = list(ranks[:most])
        for standby in self._idle:
            if standby.early in missing:
                missing.remove(standby.early)
        self._discard(max(len(self._idle) + len(missing) - most, 0))
        self._idle += [self._spawn(context, early) for early in missing]

    def pids(self) -> list[int]:
        return list(self._processes)

    def forget(self, statuses: Mapping[int, int]) -> None:
        for pid in statuses.keys() & self._processes.keys():
            self._processes.pop(pid).returncode = statuses[pid]
        self._idle = [standby for standby in self._idle if standby.process.pid not in statuses]

    def _spawn(self, context: Context, early: dict[str, str]) -> _Standby:
        connection, far = channel.pair()
        with far:
            context = replace(context, environment=context.environment | early)
            process = processes.start("harness.launch.worker", self._config, context, far)
        self._processes[process.pid] = process
        return _Standby(process, connection, early)

    def _discard(self, count: int) -> None:
        for standby in self._idle[:count]:
            os.kill(standby.process.pid, signal.SIGKILL)
            standby.connection.close()
        del self._idle[:count]
