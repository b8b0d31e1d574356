"""Where a branch's statements can run, by its condition: on which device, and on how many ranks."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness.coverage.parallel import vocabulary

_ORDER = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Reachable:
    """Where a statement can run, as far as the conditions around it show."""

    devices: frozenset[str] = frozenset({"cpu", "gpu"})
    on_several_ranks: bool = True

    def given(self, test: ast.expr, outcome: bool) -> Reachable:
        """Inside the branch that is taken when `test` has this outcome."""

        def possible(decide: Callable[[ast.expr], bool | None]) -> bool:
            return _evaluate(test, decide) in (outcome, None)

        return Reachable(
            frozenset(device for device in self.devices if possible(partial(_on_device, device))),
            self.on_several_ranks and possible(_on_several_ranks),
        )


def _evaluate(test: ast.expr, decide: Callable[[ast.expr], bool | None]) -> bool | None:
    """The value of a condition whose simple parts `decide` may know. None stands for unknown."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            value = _evaluate(operand, decide)
            return None if value is None else not value
        case ast.BoolOp(op, operands):
            values, decisive = {_evaluate(operand, decide) for operand in operands}, isinstance(op, ast.Or)
            return decisive if decisive in values else None if None in values else not decisive
    return decide(test)


def _on_device(device: str, test: ast.expr) -> bool | None:
    match test:
        case ast.Compare(left, [ast.Eq() | ast.In() | ast.NotEq() | ast.NotIn() as op], [right]):
            named = _devices(left) or _devices(right)
            return (device in named) == isinstance(op, ast.Eq | ast.In) if named else None
        case ast.Call(ast.Attribute(attr="startswith"), [prefix]):
            return device in _devices(prefix) if _devices(prefix) else None
    # A flag such as `use_gpu` can be off on that hardware, but is never on without it.
    name = _last_name(test)
    kind = vocabulary.accelerator(name) if name.lower().lstrip("_").startswith(("is_", "use_")) else None
    return False if kind and kind != device else None


def _devices(node: ast.expr) -> set[str]:
    """The devices that a text, or a list of texts, spells."""
    items = node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node]
    texts = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
    kinds = [vocabulary.accelerator(text) if text.count("_") < 2 else None for text in texts]
    if len(texts) < len(items) or not any(kinds):
        return set()  # "cpu" alone is as often the place of an offloaded tensor.
    return {kind or text for kind, text in zip(kinds, texts, strict=True)}


def _on_several_ranks(test: ast.expr) -> bool | None:
    match test:
        case ast.Compare(left, [op], [ast.Constant(int(limit))]) if type(op) in _ORDER:
            if vocabulary.is_world_size(_last_name(left)):
                outcomes = {_ORDER[type(op)](size, limit) for size in (2, max(limit, 2), max(limit, 2) + 1)}
                return outcomes.pop() if len(outcomes) == 1 else None
    return None


def _last_name(node: ast.expr) -> str:
    match node.func if isinstance(node, ast.Call) else node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
    return ""
