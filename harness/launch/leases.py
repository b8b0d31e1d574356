"""Sharing a machine's devices and ports between jobs, whichever run or user they belong to.

To hold a device is to listen on an abstract socket that is named after it, so the kernel frees it when
its holder dies and no file is left. To wait for one is to connect: the connection breaks at its release.
A job that waits also holds a ticket, named after its time of arrival, and later jobs let it go first.
"""

import hashlib
import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness.errors import HarnessError
from harness.launch import channel

#: Jobs compete only with jobs that have the same value. Each rank gets its job's own, so that a job
#: which launches jobs divides its lease and does not wait for itself.
POOL_VARIABLE = "MULTIGPU_LEASE_POOL"

#: Seconds between attempts to connect to a holder whose backlog is full, since no event signals room in it.
_RETRY_INTERVAL = 0.05
_log = logging.getLogger(__name__)


@contextmanager
def lease(
    devices: Mapping[str, str],
    count: int,
    pool: str,
    cancel: socket.socket,
    on_wait: Callable[[str | None], object],
) -> Iterator[dict[str, socket.socket]]:
    """Wait for `count` devices and hold them, all or none. `devices` maps each to the queue it is under."""
    prefix = pool_prefix(pool)
    ticket = f"{time.monotonic_ns():020}.{os.getpid()}"
    with ExitStack() as tickets:
        for queue in set(devices.values()):
            if held_ticket := channel.listen(f"{prefix}/{queue}/{ticket}"):
                tickets.enter_context(held_ticket)
        while True:
            ahead = _tickets_ahead(prefix, ticket)
            held: dict[str, socket.socket] = {}
            obstacles = set()
            for device, queue in devices.items():
                if queue in ahead:
                    obstacles.add(f"{prefix}/{queue}/{ahead[queue]}")
                elif not (claimed := channel.listen(f"{prefix}/{device}")):
                    obstacles.add(f"{prefix}/{device}")
                else:
                    held[device] = claimed
                    if len(held) == count:
                        break
            if len(held) == count:
                break
            for claimed in held.values():
                claimed.close()
            _await_any(
                obstacles,
                cancel,
                lambda pids: on_wait(f"waiting for {count} device{'s' * (count > 1)}, behind {pids}"),
            )
    on_wait(None)
    with ExitStack() as holding:
        yield {device: holding.enter_context(claimed) for device, claimed in held.items()}


def pool_prefix(pool: str) -> str:
    """How the names of a pool's leases and tickets begin."""
    return f"multigpu/{hashlib.sha256(os.fsencode(pool)).hexdigest()[:12]}"


def _tickets_ahead(prefix: str, ticket: str) -> dict[str, str]:
    """In each queue, the ticket just before this one."""
    sockets = Path("/proc/net/unix").read_text(encoding="latin-1")
    tickets = sorted(re.findall(rf"@{prefix}/(\S+)/(\d+\.\d+)$", sockets, re.MULTILINE))
    return {queue: other for queue, other in tickets if other < ticket}


def _await_any(names: set[str], cancel: socket.socket, announce: Callable[[str], object]) -> None:
    """Wait until one of the names is released. A refused connection means that it just has been."""
    with ExitStack() as stack, suppress(ConnectionRefusedError):
        try:
            holders = [stack.enter_context(channel.connect(name)) for name in names]
        except BlockingIOError:
            channel.readable([cancel], _RETRY_INTERVAL)
        else:
            pids = ", ".join(f"pid {pid}" for pid in sorted({channel.peer(each)[0] for each in holders}))
            _log.debug("waiting for %s", pids)
            announce(pids)
            channel.readable([cancel, *holders])
    if channel.readable([cancel], 0):
        raise HarnessError("the launcher was closed while this job waited for devices")


@contextmanager
def hold_ports(count: int) -> Iterator[tuple[int, ...]]:
    """Ports that the kernel hands to nobody else, yet a server that sets SO_REUSEADDR can listen on."""
    with ExitStack() as stack:
        holders = [stack.enter_context(channel.own(socket.socket())) for _ in range(count)]
        for holder in holders:
            # On every address, as that is where a store will listen. These sockets never do.
            holder.bind(("", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield tuple(holder.getsockname()[1] for holder in holders)
