"""The fixtures that a test asks for only while it runs, through ``request.getfixturevalue``.

pytest does not know them at collection. They are guessed from the texts in the code that asks, and in the
test's parameters.
"""

from collections.abc import Callable, Iterator, Sequence
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

import pytest

Definitions = Sequence[pytest.FixtureDef[Any]]


def all_fixtures(item: pytest.Function) -> Iterator[Definitions]:
    """The definitions of each fixture that the test may use, directly or through other fixtures."""
    parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
    texts = [value for value in parameters if isinstance(value, str)]
    known = item._fixtureinfo.name2fixturedefs
    names, seen = [*known, *_asked_for(item.function, texts)], set()
    while names:
        if (name := names.pop()) in seen:
            continue
        seen.add(name)
        if definitions := known.get(name) or item.session._fixturemanager.getfixturedefs(name, item):
            yield definitions
            names += _asked_for(definitions[-1].func, texts)
            names += () if name in known else definitions[-1].argnames


def _asked_for(function: Callable[..., Any], parameters: Sequence[str]) -> list[str]:
    """Every text in a function and the helpers that it calls, if any of them asks for a fixture by name."""
    first = unwrap(getattr(function, "__func__", function))
    if not isinstance(first, FunctionType) or not _has_request(first):
        return []
    functions, texts, asks = [first], list(parameters), False
    for each in functions:
        for code in _code_objects(each.__code__):
            asks = asks or "getfixturevalue" in code.co_names
            values = [*code.co_consts, *map(each.__globals__.get, code.co_names)]
            texts += [value for value in values if type(value) is str]
            functions += [
                v for v in values if type(v) is FunctionType and v not in functions and _has_request(v)
            ]
    return texts if asks else []


def _has_request(function: FunctionType) -> bool:
    code = function.__code__
    return not {"request", "getfixturevalue"}.isdisjoint(
        (*code.co_varnames, *code.co_cellvars, *code.co_names)
    )


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)
