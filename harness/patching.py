"""The one way in which the harness changes Paddle, PaddleNLP, coverage.py or Python itself.

A patch lasts as long as its process, which for a rank is one job. A patch whose target has moved fails by
name. tests/test_patches.py lists every patch.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.errors import HarnessError

_log = logging.getLogger(__name__)


class PatchError(HarnessError):
    """A library no longer works in the way that one of the harness's patches relies on."""

    def __init__(self, target: str, fault: str) -> None:
        super().__init__(
            f"the harness relies on {target}, which {fault}; use a release that `multigpu doctor` accepts"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return HarnessError, self.args


@dataclass
class Patch:
    target: str
    called: bool = False

    def require_call(self) -> None:
        """Fail if the library has gone around the patch, so that nothing goes unrecorded in silence."""
        if not self.called:
            raise PatchError(self.target, "was never called")


def replace(owner: Any, name: str, value: Any, *, new: bool = False) -> Any:
    """Set ``owner.name``, and return what was there. The attribute must exist unless it is `new`."""
    if not new and not hasattr(owner, name):
        raise PatchError(_target(owner, name), "does not exist")
    _log.debug("patching %s", _target(owner, name))
    original = getattr(owner, name, None)
    # A layer's own `__setattr__` would bind a function as a method, and that of PaddleNLP's metaclass would
    # drop `return_dict` and the like from a new `forward`. Only a C++ class's cannot be bypassed.
    if not isinstance(owner, type):
        object.__setattr__(owner, name, value)
    else:
        (type.__setattr__ if inspect.isfunction(type(owner).__setattr__) else setattr)(owner, name, value)
    return original


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = replace(owner, name, value)
    try:
        yield
    finally:
        replace(owner, name, original)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Patch]:
    """Put the decorated function in place of ``owner.name``. Its first argument is the original."""

    def install(hook: Callable[..., Any]) -> Patch:
        patch = Patch(_target(owner, name))

        def hooked(*arguments: Any, **keywords: Any) -> Any:
            patch.called = True
            return hook(original, *arguments, **keywords)

        original = replace(owner, name, hooked)
        functools.update_wrapper(hooked, original)
        # `to_static` would unwrap the hook and rewrite the original, so mark it as rewritten already.
        vars(hooked)["__already_d2s"] = True
        return patch

    return install


def _target(owner: Any, name: str) -> str:
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
