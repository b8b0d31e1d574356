"""Library servers: processes that hold the imports which are safe before CUDA starts, and fork spawned ranks.

The server starts them before it takes a job, and they die with it. Each imports the hooks' libraries, checks
that nothing unsafe came with them, and tells the server what the imports depended on. It then forks a process
for each request, which the server adopts. That process gets its own variables, imports the rest, and is from
then on like one that began as a new interpreter. Wherever a fork could differ, a new interpreter is used.
"""

import importlib
import logging
import os
import pickle
import re
import site
import socket
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NoReturn

from harness.launch import channel, processes, worker
from harness.launch.bytecode import hold_bytecode
from harness.launch.hooks import Hook
from harness.launch.messages import Context, NeedsInterpreter, ServerConfig, StartRank
from harness.launch.preloading import Preloaded, early_variables, module_files, preload, warm_hooks

_SERVERS = 2
#: The early variables that are read only once the framework or CUDA loads.
_READ_AFTER_THE_FORK = ("FLAGS_", "GLOG_", "CUDA_", "NVIDIA_")
_CUDA_LIBRARY = re.compile(r"/lib(cuda|cudart|nccl)\b[^/\n]*\.so")
_log = logging.getLogger(__name__)


def server_of(request: StartRank) -> int:
    """Forked processes share a hash seed. Ranks whose indices differ in one bit come from different servers,
    so that neighbours disagree on the order of a set, as they do under a real launcher.
    """
    return request.index.bit_count() % _SERVERS


class LibraryServers:
    """The server's side. It waits for their imports."""

    def __init__(self, config: ServerConfig) -> None:
        self._connections: list[socket.socket] = []
        self._processes = []  # `subprocess` would reap the process of a discarded Popen.
        for _ in range(_SERVERS if config.libraries else 0):
            connection, far = channel.pair()
            with far:
                self._processes.append(processes.start(__name__, config, Context.here({}), far))
            self._connections.append(connection)
        #: What their imports depended on. One that refused, or died, has sent nothing.
        self.preloaded: list[Preloaded] = [
            loaded for connection in self._connections if (loaded := channel.receive(connection)[0])
        ]

    def fork(self, request: StartRank, context: Context, end: socket.socket) -> int | None:
        """The pid of a new child of this process, or None if the rank has to be a new interpreter."""
        if not self.preloaded or _too_late(request.early, context.environment, self.preloaded[0]):
            return None
        connection = self._connections[server_of(request)]
        channel.send(connection, replace(context, environment=context.environment | request.early), [end])
        pid: int | None = channel.receive(connection)[0]
        return pid

    def close(self) -> None:
        """Fork no more ranks."""
        self.preloaded = []
        for connection in self._connections:
            connection.close()


def _too_late(wanted: Mapping[str, str], had: Mapping[str, str], libraries: Preloaded) -> list[str]:
    """The variables whose `wanted` value differs from what the libraries had, and may have read."""
    native = {name for name in early_variables(wanted) if not name.startswith(_READ_AFTER_THE_FORK)}
    return [n for n in wanted if wanted[n] != had.get(n) and (n in native or n in libraries.read)]


class _Unsafe(BaseException):
    """Not an Exception, so that no optional import takes it for a package that is absent."""


def main(config: ServerConfig, server_number: int) -> None:
    processes.die_with_parent()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    server = channel.own(socket.socket(fileno=server_number))
    try:
        libraries = preload(partial(_import_libraries, config))
        hold_bytecode(package for hook in libraries.hooks for package in hook.rank_packages())
    except (Exception, _Unsafe) as error:
        _log.debug("spawned ranks will be new interpreters: %r", error)
        os._exit(0)
    channel.send(server, replace(libraries, hooks=[]))
    while (request := channel.receive(server))[0]:
        context, (end,) = request
        with end:
            channel.send(server, _fork_sibling(partial(_run_rank, config, libraries, context), end))
    os._exit(0)


def _import_libraries(config: ServerConfig) -> list[Hook]:
    hooks: list[Hook] = pickle.loads(config.hooks)
    guard = _Guard(hooks)
    if loaded := next(filter(guard.forbids, list(sys.modules)), None):
        raise _Unsafe(f"unpickling a hook imported {loaded}")
    before = set(module_files())
    sys.meta_path.insert(0, guard)
    for name in config.libraries:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    sys.meta_path.remove(guard)
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    for file in set(module_files()) - before:
        if not file.startswith(installed):
            raise _Unsafe(f"{file} is not an installed library")
    if cuda := _CUDA_LIBRARY.search(Path("/proc/self/maps").read_text(errors="replace")):
        raise _Unsafe(f"{cuda[0]} is loaded")
    return hooks


class _Guard:
    """An import finder that lets a library look for a package that belongs in the rank, but not load it."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks

    def forbids(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package not in sys.stdlib_module_names and any(h.belongs_in_rank(package) for h in self._hooks)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.forbids(name):
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, others), None):
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        raise _Unsafe(f"{spec.name} belongs in the rank")

    exec_module = create_module


def _fork_sibling(main: Callable[[socket.socket], object], end: socket.socket) -> int | None:
    """Run `main` in a process that the server adopts, as its parent exits at once. Returns its pid."""
    reader, writer = os.pipe()

    def child(end: socket.socket) -> None:
        os.close(reader)
        os.close(writer)
        main(end)

    parent = processes.fork(lambda end: os.write(writer, b"%d" % processes.fork(child, end)), end)
    os.close(writer)
    os.waitpid(parent, 0)
    with os.fdopen(reader, "rb") as report:
        return int(report.read() or 0) or None


def _run_rank(config: ServerConfig, libraries: Preloaded, context: Context, server: socket.socket) -> None:
    processes.adopt_orphans()
    outcome: Preloaded | NeedsInterpreter
    try:
        libraries.enter(context, {})
        before = dict(os.environ)
        outcome = preload(partial(warm_hooks, config), context, libraries)
        # The loader reads its variables only as a process starts, so a new interpreter would miss them too.
        if late := [name for name in _too_late(os.environ, before, libraries) if not name.startswith("LD_")]:
            outcome = NeedsInterpreter(f"the imports set {late[0]}, which a library had read already")
    except BaseException as error:
        outcome = NeedsInterpreter(f"the imports raised {error!r}")
    worker.await_job(outcome, server)
