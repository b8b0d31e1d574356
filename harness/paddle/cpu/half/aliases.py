"""The module globals that hold one of Paddle's ops, as ``from paddle._C_ops import matmul`` makes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle

from harness.modules import Entry, imported_since
from harness.patching import replace

Op = Callable[..., Any]
_LEFT_ALONE = ("paddle.base.libpaddle", "paddle._pir_ops", "harness.")


def ops() -> dict[str, Op]:
    return {name: op for name, op in vars(paddle._C_ops).items() if callable(op)}


def rebind(earlier: dict[str, Op]) -> None:
    """Give each global that holds one of the `earlier` ops what is in that op's place now."""
    names = _names_by_id(earlier)
    newest, holders = known()
    for module, attribute in (*holders, *_holders(imported_since(newest), names)):
        if name := names.get(id(vars(module).get(attribute))):
            replace(module, attribute, getattr(paddle._C_ops, name))


@functools.cache
def known() -> tuple[Entry, list[tuple[Any, str]]]:
    """The newest module, and the globals that hold an op in it or an earlier one."""
    modules = imported_since()
    return modules[-1], list(_holders(modules, _names_by_id(ops())))


def _holders(modules: Iterable[Entry], names: dict[int, str]) -> Iterator[tuple[Any, str]]:
    for module_name, module in modules:
        if not module_name.startswith(_LEFT_ALONE):
            held = list(getattr(module, "__dict__", {}).items())
            yield from ((module, attribute) for attribute, value in held if id(value) in names)


def _names_by_id(named: dict[str, Op]) -> dict[int, str]:
    return {id(inner): name for name, op in named.items() for inner in _unwrapping(op)}


def _unwrapping(op: Op) -> list[Op]:
    return [op, *_unwrapping(op.__wrapped__)] if hasattr(op, "__wrapped__") else [op]
