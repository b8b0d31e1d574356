"""Putting a mutant into a forked rank, whose server has imported the unedited package."""

from __future__ import annotations

import builtins
import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from benchmarks.faults.planting import PlantingError, nested_codes
from benchmarks.mutants.operators import Mutant, as_edit

_EVALUATED = "_mutant_evaluated"


@dataclass(frozen=True)
class Planting:
    """An edited copy of one file. ``to_static`` reads a function's source again, so it is a real file."""

    module: str
    line: int
    copy: Path

    @classmethod
    def of(cls, mutant: Mutant, root: Path, folder: Path) -> Planting:
        # A subscript reports the evaluation, because ``to_static`` would rewrite a call.
        path, text = as_edit(replace(mutant, new=f"({_EVALUATED}[0], {mutant.new})[1]"), root)
        (copy := folder / Path(path).name).write_text(text)
        return cls(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), mutant.line, copy)

    @property
    def evaluated(self) -> Path:
        """This file exists once a rank has evaluated the edited expression."""
        return self.copy.with_name("evaluated")

    def __getitem__(self, _: int) -> None:
        self.evaluated.touch()

    def run(self, job: Callable[[Any], Any], spec: Any) -> Any:
        setattr(builtins, _EVALUATED, self)
        wrapt.register_post_import_hook(self._swap_code, self.module)
        return job(spec)

    def _swap_code(self, module: ModuleType) -> None:
        """Give the edited code to each function around the line, however it is wrapped or named now."""
        edited = {
            (code.co_name, code.co_firstlineno): code
            for code in nested_codes(SourceFileLoader("copy", str(self.copy)).get_code("copy"))
            if any(_EVALUATED in inner.co_names for inner in nested_codes(code))
        }
        gc.unfreeze()  # The server's objects are frozen, which hides them from the search.
        functions = [each for each in gc.get_referrers(vars(module)) if isinstance(each, FunctionType)]
        gc.freeze()
        swapped = False
        for function in functions:
            old = function.__code__
            if old.co_filename == module.__file__ and (new := edited.get((old.co_name, old.co_firstlineno))):
                function.__code__, swapped = new, True
        if not swapped:
            raise PlantingError(f"no function of {self.module} holds line {self.line}")
