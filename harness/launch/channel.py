"""Unix sockets between the launcher's processes: pickled messages that may carry other sockets."""

import os
import pickle
import select
import socket
import struct
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("Q")
_MAX_ATTACHMENTS = 253  # The kernel's limit for one message.
_owned: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def own(end: socket.socket) -> socket.socket:
    """Close a socket in forked children, so that its peer sees it close when this process dies."""
    end.setblocking(True)  # Whatever default timeout the user's code has set.
    end.set_inheritable(False)
    _owned.add(end)
    return end


def _close_owned() -> None:
    for end in list(_owned):
        end.close()


os.register_at_fork(after_in_child=_close_owned)


def pair(kind: socket.SocketKind = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair(type=kind)
    return own(near), own(far)


def listen(name: str) -> socket.socket | None:
    """Listen on an abstract name, unless it is taken. It has no file, and is free once its holder dies."""
    end = own(socket.socket(socket.AF_UNIX))
    try:
        end.bind(f"\0{name}")
    except OSError:
        end.close()
        return None
    end.listen(socket.SOMAXCONN)
    return end


def connect(name: str) -> socket.socket:
    """Connect to an abstract name without waiting for its holder to accept."""
    end = own(socket.socket(socket.AF_UNIX))
    end.setblocking(False)
    try:
        end.connect(f"\0{name}")
    except OSError:
        end.close()
        raise
    end.setblocking(True)
    return end


def peer(end: socket.socket) -> tuple[int, ...]:
    """The pid, user and group of the process at the other end."""
    credentials = struct.Struct("iII")
    return credentials.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))


def is_same_user(end: socket.socket) -> bool:
    """Abstract names have no permissions, so both ends ask the kernel who the other is."""
    return peer(end)[1] == os.geteuid()


def readable(ends: Iterable[socket.socket], timeout: float | None = None) -> list[socket.socket]:
    """Wait until some of the sockets have a message or have ended."""
    by_number = {end.fileno(): end for end in ends}
    poll = select.poll()
    for number in by_number:
        poll.register(number, select.POLLIN)
    milliseconds = None if timeout is None else min(max(timeout, 0) * 1000, 2**31 - 1)
    return [by_number[number] for number, _ in poll.poll(milliseconds)]


def send(end: socket.socket, message: object, attached: Sequence[socket.socket] = ()) -> None:
    """Send a message. A peer that has gone is no error here: reading from it will tell."""
    body = pickle.dumps(message)
    with suppress(ConnectionError):
        header = _LENGTH.pack(len(body))
        rights = struct.pack(f"{len(attached)}i", *(each.fileno() for each in attached))
        # A signal to a process that has reset SIGPIPE would end it, so ask for the error instead.
        end.sendmsg([header], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], socket.MSG_NOSIGNAL)
        end.sendall(body, socket.MSG_NOSIGNAL)


def receive(end: socket.socket) -> tuple[Any, list[socket.socket]]:
    """The next message and the sockets that came with it. The message is None once the peer has gone."""
    with suppress(ConnectionError):
        header, numbers, _, _ = socket.recv_fds(end, _LENGTH.size, _MAX_ATTACHMENTS)
        attached = [own(socket.socket(fileno=number)) for number in numbers]
        if header:
            (length,) = _LENGTH.unpack(header)
            body = bytearray()
            while len(body) < length and (piece := end.recv(length - len(body))):
                body += piece
            if len(body) == length:
                return pickle.loads(body), attached
    return None, []


def send_socket(dispatch: socket.socket, end: socket.socket) -> None:
    """Pass a socket in one packet, so that many processes can send through one dispatch socket."""
    with suppress(ConnectionError):
        socket.send_fds(dispatch, [b"."], [end.fileno()])


def receive_socket(dispatch: socket.socket) -> socket.socket | None:
    """The next socket that was sent, or None once every sender has closed the dispatch socket."""
    _, numbers, _, _ = socket.recv_fds(dispatch, 1, 1)
    return own(socket.socket(fileno=numbers[0])) if numbers else None


def close_writing(end: socket.socket) -> None:
    """Signal the end of the stream to the peer, and keep reading from it."""
    with suppress(OSError):
        end.shutdown(socket.SHUT_WR)
