"""What a process depends on besides the lines that it runs: files, folders, modules and variables.

A tracer starts the watch, which then lasts as long as the process. A forked child carries on with it. Each
observation is a word and a target, such as ``read /data/rows.json``:

- ``code``, ``read``, ``listed``, ``link``: Python that ran, a file's content, a folder's names, a link;
- ``absent``, ``present``: a path that was only looked for; ``module``: a place where an import looked;
- ``variable``: one of the environment;
- ``wrote``, ``made``, ``temporary``: a file, a folder and a temporary path that the process created;
- ``forked``: a child, which saves its own observations;
- ``doubt``: why the process may depend on more than was seen.
"""

import os
import site
import stat
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from harness.patching import around

#: What these read serves the run, and never a result. The files that they import are seen apart.
_BOOKKEEPERS = (
    *("coverage.", "_pytest.", "xdist.", "execnet.", "pytest_multigpu.", "psutil.", "pynvml."),
    *(f"harness.{room}." for room in ("coverage", "gate", "launch", "parity", "plugin", "report", "stored")),
)
#: These only pass a call on, as the standard library does.
_GO_BETWEENS = ("harness.patching.", "_pytest._py.", f"{__name__}.")
#: These run a function from its bytecode, so no tracer sees its lines.
_TRANSLATORS = ("paddle.jit.sot.", "numba.")
#: These list the import path to find modules and packages, which are watched in other ways.
_FINDERS = ("importlib._bootstrap_external", "importlib.metadata", "importlib_metadata", "pkg_resources")
#: These start programs that only describe the machine.
_DESCRIBERS = ("platform", "ctypes.util", "uuid")
#: These connect the ranks to each other.
_RENDEZVOUS = ("paddle.distributed.", "harness.")
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
_SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
KERNEL = ("/proc/", "/sys/", "/dev/")
LIBRARIES = tuple(f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages()))


class Watch:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._modules: set[str] = set()
        self._overwritten: set[str] = set()
        #: By identity: a name that came out of a listing of the environment was not asked for.
        self._listed: dict[int, str] = {}
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "exec": lambda code: self._path("code", getattr(code, "co_filename", "<>")),
            "object.__getattr__": self._inspected,
            "os.mkdir": lambda path, *_: self._path("made", path),
            "os.rename": lambda _, path, *__: self._overwrote(path),
            "os.fork": self._forked,
            "socket.connect": self._connected,
            **dict.fromkeys(("os.listdir", "os.scandir"), self._listing),
            **dict.fromkeys(("sqlite3.connect", "ctypes.dlopen"), self._opened_natively),
            **dict.fromkeys(("tempfile.mkdtemp", "tempfile.mkstemp"), lambda p: self._path("temporary", p)),
            **dict.fromkeys(_STARTS, self._started),
        }

    def start(self) -> None:
        handlers = self._handlers

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(on_event)
        sys.meta_path.insert(0, self)
        self._watch_status_calls()
        self._watch_variables()

    def note(self, word: str, target: str) -> None:
        self._seen.add(f"{word} {target}")

    def drain(self) -> tuple[str, ...]:
        """The observations since the last call."""
        for name in sys.modules.copy().keys() - self._modules:
            self._modules.add(name)
            # An attribute look-up on a lazy module would import it.
            with suppress(AttributeError, KeyError, TypeError):
                self._path("code", object.__getattribute__(sys.modules[name], "__dict__")["__file__"])
            if "." not in name:  # It may have been imported before the watch began.
                self.find_spec(name)
            if name in _SPAWNERS:
                self.note("doubt", "it starts processes through multiprocessing")
        seen, self._seen = self._seen, set()
        return tuple(sorted(seen))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """As the first finder, this sees every import, and finds none."""
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and not f"{folder}/".startswith(LIBRARIES):
                self._path("module", f"{folder or '.'}/{name.rpartition('.')[2]}")

    def _path(self, word: str, path: Any) -> None:
        if (whole := _absolute(path)) and whole not in self._overwritten:
            self.note(word, whole)

    def _overwrote(self, path: Any) -> None:
        """What the process finds there from now on is its own work."""
        self._path("wrote", path)
        self._overwritten.add(_absolute(path))

    def _opened(self, path: Any, _: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._overwrote(path)
        elif flags & os.O_WRONLY:
            self._path("wrote", path)
        elif not _is_bookkeeping() and not any(f.f_code.co_name == "get_code" for f in _go_betweens()):
            self._path("read" if _kind(path) else "absent", path)

    def _opened_natively(self, path: Any) -> None:
        if path and _kind(path) and not _is_bookkeeping():
            self._path("read", path)

    def _listing(self, path: Any) -> None:
        callers = (*_go_betweens(), _caller())
        if not _is_bookkeeping() and not any(_module(frame).startswith(_FINDERS) for frame in callers):
            self._path("listed", path or ".")

    def _inspected(self, owner: Any, name: str) -> None:
        if name == "__code__" and _module(sys._getframe(2)).startswith(_TRANSLATORS):
            self._path("read", owner.__code__.co_filename)

    def _forked(self) -> None:
        if not _is_bookkeeping():
            self.note("forked", os.urandom(4).hex())

    def _connected(self, _: object, address: object) -> None:
        if isinstance(address, tuple) and not _is_bookkeeping():
            module = _module(_caller())
            if not (address[0] == "127.0.0.1" and module.startswith(_RENDEZVOUS)):
                self.note("doubt", f"{module.removesuffix('.') or 'a thread'} uses the network")

    def _started(self, program: Any, *_: object) -> None:
        describes = any(_module(frame).startswith(_DESCRIBERS) for frame in _go_betweens())
        if not (describes or _is_bookkeeping() or _is_importing_a_library()):
            self.note("doubt", f"it starts the program {Path(os.fsdecode(program)).name.partition(' ')[0]}")

    def _watch_status_calls(self) -> None:
        """Python has no audit event for these."""

        def looked(real: Callable[..., Any], path: Any, *arguments: Any, **keywords: Any) -> Any:
            if keywords.get("dir_fd") is None and not _is_bookkeeping():
                self._looked_at(path, real.__name__ == "lstat")
            return real(path, *arguments, **keywords)

        for name in ("stat", "lstat", "access"):
            real = getattr(os, name)
            around(os, name)(looked)
            # shutil looks for the function in these before it passes an option.
            for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                functions.update([getattr(os, name)] if real in functions else [])
        if sys.version_info < (3, 11):  # Its pathlib keeps the function that it found at its import.
            around(Path, "stat")(looked)

    def _looked_at(self, path: Any, is_lstat: bool) -> None:
        if stat.S_ISLNK(_kind(path, follow=False)):
            self._path("link", path)
        if is_lstat and any(_module(frame) == "posixpath." for frame in _go_betweens()):
            return  # `realpath` looks at every folder above a file.
        # Native code often reads a data file that Python has only looked for.
        is_data = stat.S_ISREG(kind := _kind(path)) and not _absolute(path).endswith(".py")
        self._path("read" if is_data else "present" if kind else "absent", path)

    def _watch_variables(self) -> None:
        @around(os._Environ, "__iter__")
        def list_names(real: Callable[..., Iterator[Any]], environment: object) -> Iterator[Any]:
            names = list(real(environment))
            self._listed = {id(name): name for name in names}
            return iter(names)

        @around(os._Environ, "__getitem__")
        def get(real: Callable[..., Any], environment: object, name: Any) -> Any:
            # Libraries copy the whole environment to pass it on. A project may read any part of its copy.
            asked = id(name) not in self._listed or _is_project(_caller())
            if asked and isinstance(name, str | bytes) and not _is_bookkeeping():
                self.note("variable", os.fsdecode(name))
            return real(environment, name)


def _absolute(path: Any) -> str:
    """Nothing for what is no lasting file, such as a descriptor, bytecode or ``<string>``."""
    with suppress(TypeError, OSError):
        name = os.fsdecode(path)
        whole = os.path.abspath(name)  # noqa: PTH100 - there are thousands, and Path is slow
        if not (name.startswith("<") or whole.startswith(KERNEL) or "/__pycache__" in whole):
            return whole
    return ""


def _kind(path: Any, *, follow: bool = True, status: Callable[..., os.stat_result] = os.stat) -> int:
    """The mode of a path, or 0. `status` holds the function from before the watch."""
    try:
        return status(path, follow_symlinks=follow).st_mode
    except (OSError, TypeError, ValueError):
        return 0


def _module(frame: FrameType | None) -> str:
    return f"{frame.f_globals.get('__name__')}." if frame else ""


def _go_betweens() -> Iterator[FrameType]:
    """The frames between the watch and the code that made the call."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        (module := _module(frame)).partition(".")[0] in sys.stdlib_module_names
        or module.startswith(_GO_BETWEENS)
        or (module.startswith("harness.launch.") and frame.f_code.co_name == "__getitem__")
    ):
        yield frame
        frame = frame.f_back


def _caller() -> FrameType | None:
    *_, last = _go_betweens()
    return last.f_back


def _is_bookkeeping() -> bool:
    return _module(_caller()).startswith(_BOOKKEEPERS)


def _is_project(frame: FrameType | None) -> bool:
    if frame is None or _module(frame).startswith("harness."):
        return False
    return not frame.f_code.co_filename.startswith((*LIBRARIES, "<frozen"))


def _is_importing_a_library() -> bool:
    frame = _caller()
    while frame and not _is_project(frame):
        if _module(frame) == "importlib._bootstrap.":
            return True
        frame = frame.f_back
    return False
