"""The CPU ranks' transport: in each call, every rank sends each other member a part and waits for theirs.

A rank creates its transport when its job starts. The transport owns one listening socket, and a daemon thread
for each peer that collects what arrives. It is never closed: it ends with the rank's process.
"""

from __future__ import annotations

import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from harness.collectives.calls import Call, Channel, Snapshot, Wait, check_match, check_progress
from harness.errors import HarnessError

Address = str | tuple[str, int]

#: Seconds that a rank waits before it asks the others what they are doing.
POLL_INTERVAL = 0.5


@dataclass(eq=False)
class Task:
    """A call under way. It has the methods of the task that Paddle's process groups return."""

    transport: Transport
    call: Call
    stream: object
    channel: Channel
    number: int
    #: Takes the parts that the members sent, in the order of ``call.ranks``.
    finish: Callable[[list[Any]], None]

    def wait(self, timeout: object = None) -> bool:
        self.transport.complete(self)
        return True

    synchronize = cpu_wait = wait

    def is_completed(self) -> bool:
        return not self.transport.absent(self) and self.wait()


class Transport:
    """One rank's end of a full mesh of sockets.

    A part leaves as soon as its call is posted, and threads collect what arrives. A call ends only when
    all its members have posted theirs, a send included, so buffering never hides a hang.
    """

    def __init__(self, rank: int, addresses: Sequence[Address], secret: bytes | None = None) -> None:
        self.rank = rank
        self.recent: deque[Call] = deque(maxlen=8)
        self._addresses, self._secret = addresses, secret
        self._links: dict[int, Connection] = {}
        self._changed = threading.Condition()
        self._inbox: dict[tuple[Channel, int, int], tuple[Call, Any]] = {}
        self._posted: Counter[Channel] = Counter()
        self._pending: list[Task] = []
        self._batch: list[tuple[Any, ...]] | None = None
        self._waiting: Task | None = None
        self._finished = False
        _in_background(self._accept, Listener(addresses[rank], backlog=len(addresses), authkey=secret))

    def post(
        self, group: object, call: Call, parts: Sequence[Any], finish: Callable[[list[Any]], None]
    ) -> Task:
        """Start a call. ``parts[i]`` is for ``call.ranks[i]``."""
        channel = (group, call.is_message, call.ranks)
        stream = (group, call.is_message, frozenset(call.ranks))
        task = Task(self, call, stream, channel, self._posted[channel], finish)
        if call.is_message:
            before = self._posted[(group, True, call.ranks[::-1])]
            task.call = replace(call, behind=before, beside=before)
        with self._changed:
            self._posted[channel] += 1
            self.recent.append(call)
        self._pending.append(task)
        if self._batch is None:
            self._send(task, parts)
        else:
            self._batch.append((task, parts))
        return task

    @contextmanager
    def batch(self) -> Iterator[None]:
        """The calls made inside start together, as in an NCCL group, and end on leaving."""
        before = self._posted.copy()
        batch = self._batch = []
        try:
            yield
        finally:
            self._batch = None
        for task, parts in batch:
            if task.call.is_message:
                back = (task.channel[0], True, task.call.ranks[::-1])
                task.call = replace(task.call, behind=before[back], beside=self._posted[back])
            self._send(task, parts)
        for task, _ in batch:
            task.wait()

    def complete(self, task: Task) -> None:
        """Block until a call has ended, and with it those before it on its stream."""
        while self._batch is None and task in self._pending:
            first = next(other for other in self._pending if other.stream == task.stream)
            self._block(first)
            self._pending.remove(first)
            arrived = [self._inbox.pop((first.channel, first.number, rank)) for rank in first.call.ranks]
            for theirs, _ in arrived:
                if theirs.rank != self.rank:
                    check_match(first.call, theirs)
            first.finish([part for _, part in arrived])

    def drain(self) -> None:
        """Block until every call has ended, as synchronising a device does."""
        for task in list(self._pending):
            task.wait()

    def finish(self) -> None:
        """End the job on this rank. A send that nobody receives fails here."""
        self.drain()
        self._finished = True

    def absent(self, task: Task) -> tuple[int, ...]:
        """The ranks that a call still waits for."""
        if task not in self._pending:
            return ()
        return tuple(r for r in task.call.ranks if (task.channel, task.number, r) not in self._inbox)

    def _send(self, task: Task, parts: Sequence[Any]) -> None:
        for rank, part in zip(task.call.ranks, parts, strict=True):
            if rank == self.rank:
                self._inbox[task.channel, task.number, rank] = (task.call, part)
            else:
                self._link(rank).send((task.channel, task.number, task.call, part))

    def _block(self, task: Task) -> None:
        snapshots: dict[int, Snapshot] = {}
        self._waiting = task
        try:
            while True:
                with self._changed:
                    if self._changed.wait_for(lambda: not self.absent(task), POLL_INTERVAL):
                        return
                snapshots.update(self._poll_peers(task))
                check_progress(self.rank, {**snapshots, self.rank: self._snapshot()})
        finally:
            self._waiting = None

    def _poll_peers(self, task: Task) -> Mapping[int, Snapshot]:
        """Collect the snapshots that the peers have sent since the last poll, and request new ones."""
        answers = {}
        for rank in set(range(len(self._addresses))) - {self.rank}:
            try:
                link = self._link(rank, patient=False)
                while link.poll():
                    answers[rank] = link.recv()
                link.send(None)
            except (OSError, EOFError):
                if rank in self._links and rank in self.absent(task):
                    raise ConnectionError(f"rank {rank} is gone; it was awaited in {task.call}") from None
        return answers

    def _snapshot(self) -> Snapshot:
        with self._changed:
            task = self._waiting
            wait = Wait(task.call, task.channel, task.number, self.absent(task)) if task else None
            return Snapshot(
                dict(self._posted), wait, self._finished, self.recent[-1] if self.recent else None
            )

    def _link(self, rank: int, patient: bool = True) -> Connection:
        while rank not in self._links:
            try:
                self._links[rank] = Client(self._addresses[rank], authkey=self._secret)
            except (FileNotFoundError, ConnectionRefusedError):
                if not patient:
                    raise
                time.sleep(0.002)  # That rank has not started yet.
            except AuthenticationError:
                raise HarnessError(
                    f"rank {rank} has another secret: set MULTIGPU_SECRET to the same text on every machine"
                ) from None
            else:
                if not isinstance(self._addresses[rank], str):
                    with socket.fromfd(self._links[rank].fileno(), socket.AF_INET, socket.SOCK_STREAM) as end:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._links[rank]

    def _accept(self, listener: Listener) -> None:
        while True:
            with suppress(
                AuthenticationError, EOFError, ConnectionError
            ):  # The caller is not one of the job's ranks.
                _in_background(self._receive, listener.accept())

    def _receive(self, link: Connection) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                message = link.recv()
                if message is None:
                    link.send(self._snapshot())
                    continue
                channel, number, call, part = message
                with self._changed:
                    self._inbox[channel, number, call.rank] = (call, part)
                    self._changed.notify_all()


def _in_background(work: Callable[[Any], None], argument: object) -> None:
    threading.Thread(target=work, args=(argument,), name="multigpu-transport", daemon=True).start()
