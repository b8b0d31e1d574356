"""Monitoring the ranks of one job, in the launching process.

It asks the server for each rank, waits until all are ready, and sends their assignments. It returns when all
have finished. After a failure or a timeout it collects each rank's diagnostics and raises. It kills nothing
but a rank that is stuck; the server ends the others once the launcher closes the job's connection.
"""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from harness.errors import HarnessError
from harness.launch import channel, messages, stacks
from harness.launch.failures import RankStatus, explain, server_death
from harness.launch.messages import Assignment, job_file, log_file, result_file, stack_file
from harness.launch.pool import PRELOAD_TIMEOUT, Reservation, preload_error
from harness.launch.preloading import early_variables

# Together these stay under two seconds. Each wait ends as soon as its answer is there.
_CAUSE_GRACE = 0.4
_DIAGNOSTICS_GRACE = 1.0
_DUMP_GRACE = 0.3
_log = logging.getLogger(__name__)


def execute(
    job: bytes, reservation: Reservation, assignments: list[Assignment], timeout: float, closed: socket.socket
) -> list[bytes]:
    """Run a pickled job and return each rank's pickled result. Raises `JobError` as soon as a rank fails."""
    specs = [assignment.spec for assignment in assignments]
    specs[0].folder.mkdir(parents=True, exist_ok=True)
    for spec in specs:
        log_file(spec).write_bytes(b"")
    try:
        job_file(specs[0]).write_bytes(job)
        with ExitStack() as stack:
            _Monitor(reservation, assignments, closed, stack).run(timeout)
        return [result_file(spec).read_bytes() for spec in specs]
    except FileNotFoundError:
        if channel.readable([reservation.connection], 0):  # The scratch folder went with the server.
            raise server_death(specs[0].folder) from None
        raise


class _Monitor:
    def __init__(
        self, reservation: Reservation, assignments: list[Assignment], closed: socket.socket, stack: ExitStack
    ) -> None:
        self._reservation = reservation
        self._assignments = assignments
        self._closed = closed
        self._stack = stack
        self._statuses = [RankStatus(assignment.spec) for assignment in assignments]
        self._connections: dict[socket.socket, RankStatus] = {}

    def run(self, timeout: float) -> None:
        statuses = self._statuses
        for status in statuses:
            self._request_rank(status)
        ready = self._until(lambda: all(status.pid for status in statuses) or self._failed(), PRELOAD_TIMEOUT)
        if not ready or self._failed():
            died = [f"rank {status.spec.index} {status.headline()}" for status in statuses if status.failed]
            cause = died[0] if died else f"they did not end within {PRELOAD_TIMEOUT:g} s"
            raise preload_error(f"{self._reservation.server.output()}\n{cause}")
        for connection, status in self._connections.items():
            channel.send(connection, self._assignments[status.spec.index])
        channel.send(self._reservation.connection, messages.JobStarted())

        in_time = self._until(lambda: all(status.finished for status in statuses) or self._failed(), timeout)
        if in_time and not self._failed():
            return
        if in_time:
            self._until(self._cause_is_known, _CAUSE_GRACE)
        else:
            for status in statuses:
                status.timed_out = not status.finished
        self._collect_diagnostics()
        raise explain(statuses, None if in_time else timeout)

    def _failed(self) -> bool:
        return any(status.failed for status in self._statuses)

    def _cause_is_known(self) -> bool:
        return any(status.failed and not status.lost_peer for status in self._statuses) or all(
            status.failed or status.finished for status in self._statuses
        )

    def _collect_diagnostics(self) -> None:
        def silent() -> list[RankStatus]:
            return [
                status for status in self._statuses if status.diagnostics is None and status.exit_code is None
            ]

        for connection in self._connections:
            channel.send(connection, messages.Terminating())
        self._until(lambda: not silent(), _DIAGNOSTICS_GRACE)
        # Those that are stuck in C with the GIL held can still write their stacks, from a signal handler.
        stuck = [status for status in silent() if not status.failed]
        for status in stuck:
            status.dumped = True
            with suppress(ProcessLookupError):
                os.kill(status.pid, stacks.DUMP_SIGNAL)
        self._until(lambda: all(status.exit_code is not None for status in stuck), _DUMP_GRACE)
        for status in self._statuses:
            if status.diagnostics is None:
                with suppress(OSError):
                    dump = stack_file(status.spec).read_text(errors="replace")
                    status.stack = stacks.read_dump(dump, crashed=not status.dumped)

    def _request_rank(self, status: RankStatus, *, fresh: bool = False, may_fork: bool = True) -> None:
        connection, far = channel.pair()
        self._connections[self._stack.enter_context(connection)] = status
        early = early_variables(self._assignments[status.spec.index].environment)
        with far:
            channel.send(
                self._reservation.connection,
                messages.StartRank(status.spec.index, early, fresh, may_fork),
                [far],
            )

    def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Handle messages until the condition holds. False if the time runs out first."""
        deadline = time.monotonic() + seconds
        while not condition():
            woken = channel.readable(
                [*self._connections, self._reservation.connection, self._closed], deadline - time.monotonic()
            )
            now = time.monotonic()
            if not woken and now >= deadline:
                return False
            if self._closed in woken:
                raise HarnessError("the launcher was closed while this job ran")
            # Read a rank's last messages before the server's report that it has exited.
            for connection in [
                connection for connection in woken if connection in self._connections
            ] or woken:
                if connection is self._reservation.connection:
                    self._handle_server()
                else:
                    self._handle_rank(connection, now)
        return True

    def _handle_server(self) -> None:
        message, _ = channel.receive(self._reservation.connection)
        if not isinstance(message, messages.Exited):
            raise server_death(self._statuses[0].spec.folder)
        self._statuses[message.index].exit_code = message.status

    def _handle_rank(self, connection: socket.socket, now: float) -> None:
        status = self._connections[connection]
        message = channel.receive(connection)[0]
        _log.debug("rank %d of %s: %.200r", status.spec.index, status.spec.folder.name, message)
        match message:
            case messages.ContextRequest():
                assignment = self._assignments[status.spec.index]
                environment = assignment.context.environment | early_variables(assignment.environment)
                channel.send(connection, replace(assignment.context, environment=environment))
            case messages.Declined() | messages.NeedsInterpreter():
                del self._connections[connection]
                self._request_rank(status, fresh=True, may_fork=isinstance(message, messages.Declined))
            case messages.PreloadFailed(traceback):
                raise preload_error(traceback)
            case messages.Ready(pid):
                status.pid = pid
            case messages.Finished():
                status.finished = True
            case messages.Raised():
                # A later error, raised by a hook on exit, replaces only a skip or a lost peer.
                if status.raised is None or (status.raised.kind != "error" and message.kind == "error"):
                    status.raised, status.noticed = message, now
            case messages.Diagnostics(text, stack):
                status.diagnostics, status.stack = text, stack
            case None:
                # Its peers' sockets close at this same moment, well before the server has its status.
                status.noticed = min(status.noticed, now)
                del self._connections[connection]
