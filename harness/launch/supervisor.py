"""The supervisor: the parent of a server, which cleans up after it.

The first launcher that needs a server starts the supervisor, which forks the server. The supervisor owns the
server's address and temporary folder, and keeps a connection to each launcher that uses it. When the last
launcher disconnects or the server exits, it kills the whole process tree, removes the folder and exits.

It imports nothing slow and runs no user code, so it can act while the server is importing or after it has
crashed.
"""

import os
import shutil
import signal
import socket
import tempfile
from functools import partial
from pathlib import Path

from harness.launch import channel, processes, server
from harness.launch.messages import ServerConfig

_MAX_TEMPORARY_PATH = 40  # A socket's whole path has 107 bytes.
_STOP = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def main(config: ServerConfig, listener_number: int) -> None:
    listener = channel.own(socket.socket(fileno=listener_number))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    processes.adopt_orphans()
    temporary = tempfile.gettempdir()
    short = len(os.fsencode(temporary)) <= _MAX_TEMPORARY_PATH
    root = Path(tempfile.mkdtemp(prefix="multigpu-", dir=temporary if short else "/tmp"))
    tempfile.tempdir = None
    launchers: list[socket.socket] = []
    try:
        dispatch, inside = channel.pair(socket.SOCK_SEQPACKET)
        pid = processes.fork(partial(server.serve, config, root), inside)
        inside.close()
        _supervise(listener, dispatch, pid, launchers)
    finally:
        listener.close()
        processes.end_children()
        shutil.rmtree(root, ignore_errors=True)
        for launcher in launchers:
            channel.send(launcher, "all gone")
    os._exit(0)


def _supervise(
    listener: socket.socket, dispatch: socket.socket, pid: int, launchers: list[socket.socket]
) -> None:
    """Send each launcher the server's dispatch socket, until the last has left or the server has exited."""
    signals = processes.Signals(signal.SIGCHLD, *_STOP)
    while pid not in (ended := processes.reap()):
        for end in channel.readable([listener, signals.reader, *launchers]):
            if end is signals.reader:
                if _STOP.intersection(end.recv(4096)):
                    return
            elif end is listener:
                launcher = channel.own(listener.accept()[0])
                if channel.is_same_user(launcher):
                    channel.send(launcher, "welcome", [dispatch])
                    launchers.append(launcher)
                else:
                    launcher.close()
            elif len(launchers) == 1:
                return
            else:
                launchers.remove(end)
                end.close()
    print(f"the server ended with status {ended[pid]}", flush=True)
