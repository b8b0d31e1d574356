"""Which definitions a patch has only moved or renamed, and which it has removed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from harness.coverage.parallel.package import Package
from harness.coverage.parallel.statements import Statement
from harness.coverage.parallel.tokens import ATTRIBUTE, GLOBAL, LOCAL, module_name

#: Statements by the token for their owner, such as ``@pkg.ops.Layer.forward``.
Owners = dict[str, list[Statement]]


@dataclass(frozen=True)
class Moves:
    #: The new token for each top-level definition, and for each method, that has another name now.
    renamed: Mapping[str, str]

    @classmethod
    def between(cls, old: Sequence[Statement], new: Sequence[Statement], head: Package) -> Moves:
        before, after = (_group(side, _top_level) for side in (old, new))
        moves = cls(_pair(before, after, [lambda name, body: (_last(name), _shape(body)), _name, _body]))
        before, after = moves.owners(old), moves.owners(new)
        used = {token for statement in old for token in statement.tokens}
        methods = _pair(before, after, [lambda name, body: (name.rpartition(".")[0], _shape(body))])
        # A method that the package never called, or still calls, may be overriding another.
        return cls(
            dict(moves.renamed)
            | {
                ATTRIBUTE + _last(was): ATTRIBUTE + _last(now)
                for was, now in methods.items()
                if ATTRIBUTE + _last(was) in used and not head.files_with(rf"{_last(was)}\b")
            }
        )

    def __call__(self, token: str) -> str:
        """A token as it is spelled after the patch."""
        if not token.startswith(GLOBAL):
            return self.renamed.get(token, token)
        first, *rest = token.split(".")
        for part in rest:
            first += self.renamed.get(ATTRIBUTE + part, ATTRIBUTE + part)
            if first in self.renamed:
                first = self.renamed[first]
        return first

    def owners(self, statements: Iterable[Statement]) -> Owners:
        return _group(statements, lambda statement: self(owner_token(statement)))


def owner_token(statement: Statement) -> str:
    return f"{GLOBAL}{module_name(statement.path)}.{statement.owner}"


def _top_level(statement: Statement) -> str:
    return f"{GLOBAL}{module_name(statement.path)}.{statement.owner.partition('.')[0]}"


def _group(statements: Iterable[Statement], key: Callable[[Statement], str]) -> Owners:
    groups: Owners = {}
    for statement in statements:
        groups.setdefault(key(statement), []).append(statement)
    return groups


def _pair(
    before: Owners, after: Owners, likenesses: Iterable[Callable[[str, list[Statement]], Hashable]]
) -> dict[str, str]:
    """Pair the names that went with those that came. A wrong pair is safe: its statements will differ."""
    pairs: dict[str, str] = {}
    for likeness in likenesses:
        free: dict[Hashable, list[str]] = {}
        for name in sorted(after.keys() - before.keys() - set(pairs.values())):
            free.setdefault(likeness(name, after[name]), []).append(name)
        for name in sorted(before.keys() - after.keys() - pairs.keys()):
            if alike := free.get(likeness(name, before[name])):
                pairs[name] = alike.pop(0)
    return pairs


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _name(name: str, _: list[Statement]) -> str:
    return _last(name)


def _body(_: str, statements: list[Statement]) -> Hashable:
    return _shape(statements)


def _shape(statements: Iterable[Statement]) -> Hashable:
    """The tokens, with every name blank."""
    names = (GLOBAL, LOCAL, ATTRIBUTE)
    return tuple(token[0] if token.startswith(names) else token for s in statements for token in s.tokens)
