"""Reading a package's bytecode ahead of the fork, without running any of it.

That is a quarter of the time that a forked rank takes to import Paddle and PaddleNLP.
"""

import importlib.util
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from harness.launch.preloading import stamp_of
from harness.patching import around


def hold_bytecode(packages: Iterable[str]) -> None:
    """From now on, an import takes a module's code from memory, unless its file has changed."""
    held: dict[tuple[str, int | None], CodeType | None] = {}
    specs = filter(None, map(importlib.util.find_spec, packages))
    for folder in (folder for spec in specs for folder in spec.submodule_search_locations or ()):
        for file in map(str, Path(folder).rglob("*.py")):
            # A file without bytecode has never been imported, and compiling it would take long.
            if Path(importlib.util.cache_from_source(file)).exists():
                key = file, stamp_of(file)
                with suppress(OSError, SyntaxError, ValueError):
                    held[key] = SourceFileLoader(file, file).get_code(file)

    @around(SourceFileLoader, "get_code")
    def get_code(original: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> CodeType:
        # A subclass, such as a type checker's, may compile the source in its own way.
        plain = type(loader) is SourceFileLoader
        return (plain and held.get((loader.path, stamp_of(loader.path)))) or original(loader, name)
