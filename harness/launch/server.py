"""The server: the parent process of ranks.

The supervisor forks it. It preloads the slow imports once, then receives one connection for each job through
its dispatch socket. It starts the job's ranks, reports their exit codes, and owns the job's scratch folder
and a copy of its lease. When the connection closes, it kills the ranks and their descendants and releases
both. The supervisor kills it once no launcher is left.
"""

import itertools
import os
import shutil
import signal
import socket
import traceback
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness.launch import channel, messages, processes, worker
from harness.launch.libraries import LibraryServers
from harness.launch.messages import Context, ServerConfig, StartRank
from harness.launch.preloading import Preloaded, preload, warm_hooks
from harness.launch.standby import StandbyRanks


@dataclass
class _Job:
    scratch: Path
    context: Context | None = None
    lease: list[socket.socket] = field(default_factory=list)
    requests: dict[int, StartRank] = field(default_factory=dict)
    #: The pid of each living rank, by index.
    ranks: dict[int, int] = field(default_factory=dict)
    #: Its launcher has disconnected or died.
    over: bool = False


def serve(config: ServerConfig, root: Path, dispatch: socket.socket) -> None:
    processes.adopt_orphans()
    try:
        preloaded = preload(partial(warm_hooks, config) if config.start == "fork" else list)
    except BaseException:
        failure = messages.PreloadFailed(traceback.format_exc())
        while connection := channel.receive_socket(dispatch):
            with connection:
                request, _ = channel.receive(connection)
                # The imports may succeed for a later job, so that job must start a new server.
                channel.send(
                    connection, failure if request and request.fresh else messages.Declined(permanently=True)
                )
    else:
        _Server(config, preloaded, root).run(dispatch)
    finally:
        # The supervisor does this too, unless it is the one that was killed.
        processes.end_children()
        shutil.rmtree(root, ignore_errors=True)


class _Server:
    """Each job is one connection to its launcher. It ends when that connection does, for whatever reason."""

    def __init__(self, config: ServerConfig, preloaded: Preloaded, root: Path) -> None:
        self._config = config
        self._preloaded = preloaded
        self._scratches = (root / str(number) for number in itertools.count())
        self._jobs: dict[socket.socket, _Job] = {}
        self._libraries = LibraryServers(config)
        self._standby = StandbyRanks(config, self._libraries)
        self._helpers = processes.children()  # These were started for the imports, and belong to no job.

    def run(self, dispatch: socket.socket) -> None:
        signals = processes.Signals(signal.SIGCHLD)
        while True:
            connections = [connection for connection, job in self._jobs.items() if not job.over]
            for end in channel.readable([dispatch, signals.reader, *connections]):
                if end is signals.reader:
                    end.recv(4096)
                elif end is not dispatch:
                    self._handle(end, self._jobs[end])
                elif connection := channel.receive_socket(dispatch):
                    self._jobs[connection] = _Job(next(self._scratches))
                else:
                    return
            self._reap()

    def _handle(self, connection: socket.socket, job: _Job) -> None:
        message, attached = channel.receive(connection)
        match message:
            case messages.Request(context, fresh):
                held = [self._preloaded, *self._libraries.preloaded]
                if not fresh and (mismatch := next(filter(None, (p.mismatch(context) for p in held)), None)):
                    channel.send(connection, mismatch)
                else:
                    job.context = context
                    job.scratch.mkdir(mode=0o700)
                    channel.send(connection, messages.Accepted(job.scratch))
            case messages.HoldLease():
                job.lease += attached
            case StartRank():
                with attached[0] as end:
                    self._start_rank(job, message, end)
            case messages.JobStarted():
                assert job.context is not None
                self._standby.prepare(job.context, list(job.requests.values()))
            case None:
                job.over = True
                for pid in job.ranks.values():
                    os.kill(pid, signal.SIGKILL)

    def _start_rank(self, job: _Job, request: StartRank, end: socket.socket) -> None:
        assert job.context is not None
        job.requests[request.index] = request
        if declined := job.ranks.get(request.index):
            os.kill(declined, signal.SIGKILL)
        if self._config.start == "fork":
            job.ranks[request.index] = processes.fork(partial(worker.run_rank, self._preloaded), end)
        else:
            job.ranks[request.index] = self._standby.assign(job.context, request, end)

    def _reap(self) -> None:
        """Report the ranks that have ended, and close the jobs that have none left."""
        statuses = processes.reap()
        self._standby.forget(statuses)
        for connection, job in self._jobs.items():
            for index, pid in list(job.ranks.items()):
                if pid in statuses:
                    del job.ranks[index]
                    channel.send(connection, messages.Exited(index, statuses[pid]))
        for connection, job in list(self._jobs.items()):
            if job.over and not job.ranks:
                self._close(connection, job)

    def _close(self, connection: socket.socket, job: _Job) -> None:
        del self._jobs[connection]
        # A running rank adopts its own orphans, so those that the server has adopted are a dead rank's.
        living = [pid for other in self._jobs.values() for pid in other.ranks.values()]
        processes.end_children(keep={*living, *self._standby.pids(), *self._helpers})
        shutil.rmtree(job.scratch, ignore_errors=True)
        for end in (*job.lease, connection):
            end.close()
