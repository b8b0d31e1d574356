"""Whether two jobs are the same job: a digest of all that a job is, and of where it would run."""

import hashlib
import io
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

#: These name the running test or worker, and say nothing about a job.
_BOOKKEEPING = ("PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER", "COV_CORE_CONTEXT")
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}{os.sep}",
)
#: Text that could name a file.
_PATH = re.compile(r"(?=.*\w)(?=.*[./]).{1,500}")
#: What Python adds to a class for its own use.
_CLASS_MACHINERY = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__dataclass_fields__")


@dataclass(frozen=True)
class Identity:
    digest: str
    #: Paths that the job names, itself or through a variable. Native code may read them unseen.
    files: tuple[str, ...]


def identify(job: object, *settings: object) -> Identity | None:
    """None when part of the job cannot be pickled. Such a job never shares a baseline."""
    environment = sorted(item for item in os.environ.items() if item[0] not in _BOOKKEEPING)
    place = repr((settings, environment, Path.cwd(), sys.path))
    describer = _Describer(description := io.BytesIO())
    try:
        describer.dump(job)
    except Exception:
        return None
    digest = hashlib.sha256(description.getbuffer())
    digest.update(place.encode(errors="backslashreplace"))
    return Identity(digest.hexdigest()[:24], tuple(sorted(describer.files)))


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickle that is only ever hashed. It includes the user's code, with every global that it uses."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: set[str] = set()
        self._variables = {name: text for name, text in os.environ.items() if _PATH.fullmatch(text)}
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Path) or (type(value) is str and _PATH.fullmatch(value)):
            self.files.add(str(Path(str(value)).absolute()))
        if type(value) is str and value in self._variables:
            self.files.add(str(Path(self._variables[value]).absolute()))
        # As bytes, equal strings hash alike whether or not they are one object.
        return value.encode(errors="backslashreplace") if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            symbols = (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars)
            # As bytes, a library's file is not one that the job names, so its folder is not searched.
            file = value.co_filename
            where = (os.fsencode(file) if file.startswith(_LIBRARIES) else file, value.co_firstlineno)
            signature = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags)
            body = (value.co_code.hex(), getattr(value, "co_exceptiontable", b"").hex(), value.co_consts)
            return tuple, ((symbols, where, signature, body),)
        if isinstance(value, ModuleType) and value.__name__ in sys.modules:
            # A rank imports it afresh, so only its file counts, and `inputs` watches that.
            return tuple, (("module", value.__name__),)
        if not isinstance(value, FunctionType | type) or _is_library(value):
            return super().reducer_override(value)
        if id(value) in self._seen:
            return tuple, (("again", self._seen[id(value)][0]),)
        self._seen[id(value)] = (len(self._seen), value)
        if isinstance(value, type):
            members = [(name, member) for name, member in vars(value).items() if name not in _CLASS_MACHINERY]
            return tuple, ((value.__qualname__, value.__bases__, members),)
        names = dict.fromkeys(_names(value.__code__))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [(name, value.__globals__[name]) for name in names if name in value.__globals__]
        defaults = (value.__defaults__, value.__kwdefaults__)
        return tuple, ((value.__code__, defaults, vars(value), cells, used),)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(value: FunctionType | type) -> bool:
    # A decorator's wrapper claims the module of what it wraps, so a function's globals say where it is from.
    home = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
    return _is_library_module(str(home)) and _is_library_module(value.__module__)


def _is_library_module(name: str) -> bool:
    """Installed code reaches a rank by name, so a patch in this process cannot change what the rank runs."""
    module = sys.modules.get(name)
    if module is None or name == "__main__" or name.startswith("harness.cases") or ".test_" in f".{name}":
        return False
    file = vars(module).get("__file__")
    return file.startswith(_LIBRARIES) if file else "__path__" not in vars(module)
