"""Pickling jobs, results and exceptions between the test and its ranks.

Code from a test file is pickled by value. A rank could not always import that file, and if it did it would
lose the rewritten asserts and whatever the test has changed in the file's globals.
"""

import importlib.util
import io
import marshal
import pickle
import pkgutil
import sys
import threading
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_STAND_IN = "__multigpu_stand_in__"
_registry = threading.Lock()  # cloudpickle's list of by-value modules is global.


def pack(value: object) -> bytes:
    return _Packer().pack(value)


def pack_job(job: object) -> bytes:
    """Pack a job together with the top-level definitions of test files that it uses."""
    packer = _Packer()
    packer.pack(job)
    return packer.pack(packer.definitions.copy())


def unpack_job(packed: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    job = unpickler.load()
    for file, definition in unpickler.load():
        _register(file, definition)
    return job


def unpack_exception(packed: bytes | None) -> BaseException | None:
    """The exception, if it can be rebuilt from the standard library and what is already imported."""

    class NoImports(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module not in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
                raise ImportError(module)
            return super().find_class(module, name)

    try:
        exception = NoImports(io.BytesIO(packed or b"")).load()
    except Exception:
        return None
    return exception if isinstance(exception, BaseException) else None


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self._by_value: dict[str, bool] = {}
        self.definitions: list[tuple[str, object]] = []

    def pack(self, value: object) -> bytes:
        self.dump(value)
        return self._buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            # cloudpickle drops the file name, which tracebacks, coverage and `inspect` all need.
            return marshal.loads, (marshal.dumps(value),)
        if not issubclass(type(value), (type, FunctionType)):
            return NotImplemented
        if value.__module__ == "builtins" and (home := _real_home(value)):
            return pkgutil.resolve_name, (f"{home}:{value.__name__}",)
        module = sys.modules.get(value.__module__)
        if module is None or not self._is_sent_by_value(module):
            return super().reducer_override(value)
        if vars(module).get(value.__qualname__) is value:
            self.definitions.append((str(module.__file__), value))
        with _registry:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)

    def _is_sent_by_value(self, module: ModuleType) -> bool:
        name, file = module.__name__, getattr(module, "__file__", None) or ""
        if name not in self._by_value:
            self._by_value[name] = file.endswith(".py") and (
                _STAND_IN in vars(module) or _is_rewritten(module, Path(file)) or not _is_found(name, file)
            )
        return self._by_value[name]


def _real_home(kind: Any) -> str | None:
    """The module of a class that calls itself a builtin, as a test runner's exceptions do for brevity."""
    home = getattr(kind.__init__, "__module__", None)
    return home if getattr(sys.modules.get(home or ""), kind.__name__, None) is kind else None


def _is_rewritten(module: ModuleType, file: Path) -> bool:
    """An import hook that rewrites asserts adds globals that no source could name. Libraries do not count."""
    library = module.__name__.startswith("harness.") or {"site-packages", "dist-packages"} & set(file.parts)
    return any(name.startswith("@") for name in vars(module)) and (
        file.name.startswith("test_") or not library
    )


def _is_found(name: str, file: str) -> bool:
    """Whether a new process would get this file by importing this name."""
    parts = name.split(".")
    spec = None
    for depth in range(1, len(parts) + 1):
        within = spec and list(spec.submodule_search_locations or ())
        try:
            spec = next(
                filter(None, (each.find_spec(".".join(parts[:depth]), within) for each in sys.meta_path))
            )
        except (StopIteration, KeyError):  # KeyError: a namespace package whose parent was never imported.
            return False
    assert spec is not None
    return spec.origin == "frozen" or Path(spec.origin or "").resolve() == Path(file).resolve()


def _register(file: str, definition: Any) -> None:
    """Put a definition that was pickled by value in its module, where `pickle` and `inspect` look for it."""
    name = definition.__module__
    if name not in sys.modules:
        sys.modules[name] = _stand_in(name, file)
    if name == "__main__" or _STAND_IN in vars(sys.modules[name]):
        vars(sys.modules[name]).update({definition.__qualname__: definition, "__file__": file})


def _stand_in(name: str, file: str) -> ModuleType:
    """A module that runs its file only if it is asked for a name that was not sent."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)

    def run_file(attribute: str) -> Any:
        if attribute.startswith("_") and attribute.endswith("_"):  # Introspection, as by `inspect`.
            raise AttributeError(attribute)
        del vars(module)["__getattr__"]
        definitions = dict(vars(module))
        assert spec.loader is not None
        spec.loader.exec_module(module)
        vars(module).update(definitions)
        return getattr(module, attribute)

    vars(module).update({_STAND_IN: True, "__getattr__": run_file})
    return module
