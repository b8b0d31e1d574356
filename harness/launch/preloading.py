"""Preloading the slow imports, and deciding whether a later job may reuse them.

A server or a standby rank preloads once, and records what the imports depended on: variables, the import path
and files. A job may use that process only if a new process would have imported the same code.
"""

import gc
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from harness import log
from harness.launch.hooks import Hook
from harness.launch.messages import Context, Declined, ServerConfig

#: Read by the loader, the interpreter's start-up or a C library, where the reading cannot be watched.
_EARLY_PREFIXES = (
    *("LD_", "GLIBC_", "MALLOC_", "LC_", "PYTHON", "COVERAGE_PROCESS_", "COV_CORE_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "NPY_"),
    *("FLAGS_", "GLOG_", "CUDA_", "NVIDIA_"),
)
_EARLY_NAMES = ("LANG", "TZ", "HOME")
_SUFFIXES = frozenset(all_suffixes())
_log = logging.getLogger(__name__)


def early_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that have no effect once a process has started and done its imports."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if name.startswith(_EARLY_PREFIXES) or name in _EARLY_NAMES
    }


@dataclass(frozen=True)
class Preloaded:
    """What the imports of this process depended on, and what they changed."""

    hooks: list[Hook]
    #: Each variable that they looked at, with its value at the start.
    read: dict[str, str | None]
    #: Each variable that they set, or removed (None).
    written: dict[str, str | None]
    path_before: list[str]
    path_after: list[str]
    #: The top-level modules that they loaded or looked for in vain.
    names: frozenset[str]
    origins: dict[str, list[str]]
    stamps: dict[str, int | None]

    def mismatch(self, context: Context) -> Declined | None:
        """Why a new process with this context would not end up with the same imports, if it would not."""
        if any(context.environment.get(name) != value for name, value in self.read.items()):
            return Declined()
        if _origins(self.names, context) != self.origins:
            return Declined()
        if any(stamp_of(file) != stamp for file, stamp in self.stamps.items()):
            return Declined(permanently=True)
        return None

    def enter(self, context: Context, own: dict[str, str]) -> None:
        """Set the variables, folder and path as if the process had started in `context`, then add `own`."""
        wanted = {**context.environment, **self.written, **own}
        for name in os.environ.keys() | wanted.keys():
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value
        os.chdir(context.cwd)
        sys.path[:] = [*self.path_before, *context.path, *self.path_after]
        # A module may have been written since these folders were listed. Dropping only the entries that
        # are relative or were missing is not enough, as a folder's time stamp is coarse.
        for entry, finder in list(sys.path_importer_cache.items()):
            if finder is None or not entry.startswith("/"):
                del sys.path_importer_cache[entry]
            elif entry in context.path and hasattr(finder, "invalidate_caches"):
                finder.invalidate_caches()


def warm_hooks(config: ServerConfig) -> list[Hook]:
    hooks: list[Hook] = pickle.loads(config.hooks)
    for hook in hooks:
        hook.warm(config.device)
    return hooks


def preload(
    imports: Callable[[], list[Hook]], context: Context | None = None, earlier: Preloaded | None = None
) -> Preloaded:
    """Do the imports, and watch what they depend on.

    `context` is what this process began with, by default what it has now. The files of `earlier` imports are
    left out, as the server checks those.
    """
    log.start()
    context = context or Context.here({})
    began = time.time_ns()
    origins = _origins(None, context)  # Taken first, or a module that appears meanwhile would go unseen.
    gc.disable()  # Imports make little garbage, and looking for it takes a good part of their time.
    with _variables_read() as read, _imports_missed() as missed, _data_files_read() as data:
        hooks = imports()
    gc.freeze()  # A collection in a forked rank would write to every object, and so copy every page.
    gc.enable()

    modules = dict(sys.modules)
    _log.debug("%d modules imported in %.2f s", len(modules), (time.time_ns() - began) / 1e9)
    names = frozenset(name.partition(".")[0] for name in modules.keys() | missed) - {"__main__"}
    files = {*module_files(), *data}.difference(earlier.stamps if earlier else ())
    stamps = {file: stamp_of(file) for file in files}
    before, after = context.environment, dict(os.environ)
    kept = [position for position, entry in enumerate(sys.path) if entry in context.path] or [0]
    return Preloaded(
        hooks=hooks,
        read={name: before.get(name) for name in read},
        written={name: after.get(name) for name in before | after if before.get(name) != after.get(name)},
        path_before=sys.path[: kept[0]],
        path_after=[entry for entry in sys.path[kept[0] :] if entry not in context.path],
        names=names,
        origins={name: places for name, places in origins.items() if name in names or "/" in name},
        # A file that changed during the imports may have been read before the change.
        stamps={
            file: -1 if stamp and began <= stamp <= time.time_ns() else stamp
            for file, stamp in stamps.items()
        },
    )


def module_files() -> list[str]:
    modules = filter(_is_module, list(sys.modules.values()))
    # An attribute look-up on a lazy module would import it.
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return [file for file in files if isinstance(file, str)]


def _is_module(candidate: object) -> bool:
    return issubclass(type(candidate), type(sys))


def stamp_of(file: str) -> int | None:
    """The time of the last change. Unlike the modification time, no tool can set it back."""
    try:
        return os.stat(file).st_ctime_ns  # noqa: PTH116 - thousands for each job, and Path is slower
    except OSError:
        return None


def _origins(names: frozenset[str] | None, context: Context) -> dict[str, list[str]]:
    """Where the context's path has each name (None: all): a namespace package's folders, or its one place."""
    modules: dict[str, list[str]] = {}
    namespaces: dict[str, list[str]] = {}
    for entry in dict.fromkeys(os.path.realpath(os.path.join(context.cwd, each)) for each in context.path):  # noqa: PTH118
        try:
            children = sorted(os.listdir(entry))  # noqa: PTH208
        except NotADirectoryError:
            modules[entry] = [str(stamp_of(entry))]  # An archive, which may hold anything.
            continue
        except OSError:
            continue
        for child in children:
            name, dot, suffix = child.partition(".")
            if name in modules or (names is not None and name not in names):
                continue
            place = f"{entry}/{child}"
            if dot + suffix in _SUFFIXES or (not dot and stamp_of(f"{place}/__init__.py")):
                modules[name] = [place]
            elif not dot:
                namespaces.setdefault(name, []).append(place)
    return namespaces | modules


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    """Collect the variables that are asked for by name. Copying the whole environment asks for none."""
    read: set[str] = set()
    listed: dict[int, str] = {}  # By identity: a name that came out of a listing was not asked for.
    plain: Any = type(os.environ)

    class Watched(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            for name in super().__iter__():
                yield listed.setdefault(id(name), name)

        def __getitem__(self, name: str) -> Any:
            if isinstance(name, str) and id(name) not in listed:
                read.add(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            self.get(name)  # Setting a variable to the value that it has would leave no other trace.
            super().__setitem__(name, value)

    os.environ.__class__ = Watched
    try:
        yield read
    finally:
        os.environ.__class__ = plain


@contextmanager
def _data_files_read() -> Iterator[set[str]]:
    """Collect the files that Python code opens and never writes, apart from bytecode and the kernel's."""
    read: set[str] = set()
    written: set[str] = set()
    watching = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if watching and event == "open" and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
            if not path.endswith(".pyc") and not path.startswith(("/proc/", "/sys/", "/dev/")):
                (written if arguments[2] & (os.O_WRONLY | os.O_RDWR) else read).add(path)

    sys.addaudithook(audit)  # It cannot be removed.
    try:
        yield read
    finally:
        watching = False
        read -= written | {path for path in read if Path(path).is_dir()}


@contextmanager
def _imports_missed() -> Iterator[set[str]]:
    """Collect the modules that nothing could find: an optional import may succeed on another path."""
    missed: set[str] = set()

    class MissRecorder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            missed.add(name)

    finder = MissRecorder()
    sys.meta_path.append(finder)
    try:
        yield missed
    finally:
        sys.meta_path.remove(finder)
