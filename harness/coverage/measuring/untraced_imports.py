"""Keep the tracer out of code that is not measured.

Before Python 3.12, a trace function halves the speed of all Python code, measured or not.
"""

from __future__ import annotations

import importlib
import site
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

from harness.patching import replace

if TYPE_CHECKING:
    from harness.coverage.measuring.tracing import Scope


def _call_traced_by(tracer: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """The tracer is switched and restored in one frame, so it sees a return for each call."""
    before = sys.gettrace()
    if before is tracer:
        return function(*arguments, **keywords)
    sys.settrace(tracer)
    try:
        return function(*arguments, **keywords)
    finally:
        sys.settrace(before)


def skip_library_imports(scope: Scope) -> Callable[[], None]:
    """Import the installed packages that `scope` leaves out untraced, until the result is called."""
    machinery: Any = importlib.import_module("importlib._bootstrap")
    load, tracer, thread = machinery._load_unlocked, sys.gettrace(), threading.current_thread()
    installed = tuple(f"{folder}/" for folder in site.getsitepackages())

    def load_module(spec: ModuleSpec) -> Any:
        package = spec.name.partition(".")[0]
        if package in sys.stdlib_module_names or threading.current_thread() is not thread:
            return load(spec)
        library = (spec.origin or "").startswith(installed) and not may_measure(scope, package)
        return _call_traced_by(None if library else tracer, load, spec)

    if tracer:
        replace(machinery, "_load_unlocked", load_module)
    return lambda: replace(machinery, "_load_unlocked", load)


def may_measure(scope: Scope, package: str) -> bool:
    if not (scope.folders or scope.packages):
        return bool(scope.include)
    names = {name.partition(".")[0] for name in scope.packages}
    return package in names or any(
        package in folder.split("/") or folder.endswith("-packages") for folder in scope.folders
    )
