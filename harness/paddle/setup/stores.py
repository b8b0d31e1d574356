"""Paddle's rendezvous stores, which are TCP servers that take any caller's word.

A store listens on every interface, whatever address it is given. When all the ranks of a job are on one
machine, these patches bind each store's socket to the loopback interface as soon as Paddle has opened it.
They are installed once Paddle is imported, and last until the process ends.
"""

import functools
import os
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import paddle.distributed as dist
from paddle.base import core

from harness.paddle.environment import endpoints
from harness.patching import around

_LOOPBACK = "127.0.0.1"


def install() -> None:
    around(core, "create_or_get_global_tcp_store")(_global_store)

    # Resharding would otherwise open the global store from C++, if nothing has opened it before.
    @around(dist.ProcessMesh, "__init__")
    def open_store_first(construct: Any, *arguments: Any, **keywords: Any) -> None:
        if _on_one_machine() and len(endpoints()) > 1 and not dist.get_rank():
            core.create_or_get_global_tcp_store()
        construct(*arguments, **keywords)

    @around(core.TCPStore, "__init__")
    def other_store(construct: Any, store: Any, hostname: str, port: int, *rest: Any, **options: Any) -> None:
        local = _on_one_machine() and hostname in (_LOOPBACK, "localhost", endpoints()[0][0])
        construct(store, _LOOPBACK if local else hostname, port, *rest, **options)
        if local:
            _confine(port)


def _on_one_machine() -> bool:
    """Both the harness's launcher and Paddle's say so."""
    local = os.environ.get("PADDLE_LOCAL_SIZE")
    return local is not None and local == os.environ.get("PADDLE_GLOBAL_SIZE")


@functools.cache
def _global_store(create: Any) -> Any:
    master = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    host, _, port = master.rpartition(":")
    host = _LOOPBACK if _on_one_machine() else host
    # A rank that connects before rank 0 listens sleeps for three seconds.
    while dist.get_rank() and not _listens(host, int(port)):
        time.sleep(0.002)
    if not _on_one_machine():
        return create()
    # Told the true size, rank 0 would wait for all the others before its socket could be confined.
    with _variables(PADDLE_MASTER=f"{host}:{port}", PADDLE_TRAINERS_NUM="1"):
        store = create()
    _confine(int(port))
    return store


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    """Change what C++ reads. ``os.environ`` keeps the true values."""
    for name, value in values.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in values:
            os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)


def _confine(port: int) -> None:
    """Look at this process's own sockets. Reading the machine's table of connections takes far longer."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # Another thread may have closed it.
            if not link.is_socket():
                continue
            # With the flag, Python leaves the socket's mode alone even if the job has set a default timeout.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with socket.socket(type=kind, fileno=os.dup(int(link.name))) as copy:
                listens = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and copy.family != socket.AF_UNIX and copy.getsockname()[1] == port:
                    _bind_to_loopback(copy)


def _bind_to_loopback(listener: socket.socket) -> None:
    try:
        # Only a privileged process may set it a second time, as a client in the server's own process would.
        if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except OSError as error:
        warnings.warn(
            f"Paddle's store listens on port {listener.getsockname()[1]} of every interface: {error}. "
            "Confining it to loopback needs Linux 5.7 or later.",
            stacklevel=1,
        )
