"""Applying a workaround in a rank.

A workaround patches a module as soon as that is imported, and lasts until the job ends. It is listed with its
case only once it has changed something, so one whose bug is fixed goes quiet.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import wrapt

from harness import changes
from harness.layout import Layout
from harness.rank import Rank
from harness.upstream import BUGS


@dataclass(frozen=True)
class Application:
    """One workaround in one rank."""

    bug: str
    rank: Rank
    #: The layout under test, which on the baseline is not the rank's own.
    layout: Layout

    def note(self) -> None:
        changes.note("workaround", f"{self.bug} {BUGS[self.bug].workaround}")


Patcher = Callable[[Application, Any], None]

_patchers: list[tuple[str, str, Patcher]] = []
_applied: set[str] = set()


def workaround(bug: str, *modules: str) -> Callable[[Patcher], None]:
    """Register the decorated function, which is called with each of the modules that the job imports."""
    return lambda patcher: _patchers.extend((bug, module, patcher) for module in modules)


def apply(application: Application) -> None:
    for bug, module, patcher in () if application.bug in _applied else _patchers:
        if bug == application.bug:
            wrapt.register_post_import_hook(functools.partial(patcher, application), module)
    _applied.add(application.bug)
