"""The statements that a patch changes, found by comparing syntax instead of lines.

So an edit to any line of a statement counts for that statement, and comments, docstrings, formatting, moves
and consistent renames count for nothing.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile

from harness.coverage.parallel.moves import Moves, Owners, owner_token
from harness.coverage.parallel.package import Package
from harness.coverage.parallel.statements import MODULE, Statement
from harness.coverage.parallel.tokens import LOCAL


@dataclass(frozen=True)
class Edit:
    """One changed statement."""

    #: In the new code. For a deletion, the statement that is now nearest to it.
    statement: Statement
    #: The statement that was added or changed, or the one that was deleted.
    subject: Statement
    #: Why it is parallel; None if it is not.
    reason: str | None
    #: A comparison has run it if it ran one of these lines.
    proof: frozenset[tuple[str, int]]
    #: The layout words, such as ``sp``, of a deleted branch or method. Only such a layout would have run it.
    needs: frozenset[str] = frozenset()

    @property
    def deletion(self) -> bool:
        return self.subject is not self.statement


def find_edits(base: Package, head: Package, paths: Collection[str]) -> list[Edit]:
    """`paths` are the files that differ between the two, or are in only one."""
    old = [statement for path in sorted(paths) for statement in base.readable(path)]
    new = [statement for path in sorted(paths) for statement in head.readable(path)]
    patch = _Patch(base, head, Moves.between(old, new, head))
    before, after = patch.moves.owners(old), patch.moves.owners(new)
    edits = [edit for name in after for edit in patch.within(before.get(name, []), after[name])]
    edits += [edit for name in before if name not in after for edit in patch.removal(before[name], after)]
    edits += patch.stale_uses(old, new)
    # Several deletions can count against one statement, which may have been edited as well.
    distinct = {(edit.statement, edit.needs): edit for edit in sorted(edits, key=lambda e: bool(e.reason))}
    return sorted(distinct.values(), key=lambda edit: (edit.statement.path, edit.statement.lines.start))


@dataclass(frozen=True)
class _Patch:
    base: Package
    head: Package
    moves: Moves

    def within(self, old: Sequence[Statement], new: Sequence[Statement]) -> Iterator[Edit]:
        """The edits inside one function, class or top-level name."""
        before, after = ([(*s.block, *map(self.moves, s.tokens)) for s in side] for side in (old, new))
        if before == after or self._only_renames_variables(before, after, new[0]):
            return
        matcher = SequenceMatcher(None, before, after, autojunk=False)
        for tag, start, stop, first, last in matcher.get_opcodes():
            if tag == "equal":
                continue
            removed, added = old[start:stop], new[first:last]
            # Taking the last parallel name out of a function does not make that edit a plain one.
            was = self._why([*old[:1], *removed] if new[0].in_function else removed)
            for statement in added:
                if statement.kind != "pass":
                    yield self._edit(statement, statement, self.head.why_parallel(statement) or was)
            for gone, needs in _deletions(removed, added):
                yield self._edit(_nearest(new, first, gone.block), gone, self._why([gone]), needs)

    def removal(self, old: Sequence[Statement], after: Owners) -> Iterator[Edit]:
        """A deleted method counts against its class, and a module's deleted code against the module."""
        parent = self.moves(owner_token(old[0])).rpartition(".")[0]
        if parent in after:
            yield self._edit(after[parent][0], old[0], self._why(old), old[0].layout_words)
        elif old[0].owner == MODULE and (left := self.head.readable(old[0].path)):
            proof = frozenset((s.path, line) for s in left if s.in_function for line in s.proof)
            if code := [statement for statement in old if statement.kind == "code"]:
                yield Edit(left[0], code[0], self._why(code), proof or frozenset(self.head.proof(left[0])))

    def stale_uses(self, old: Sequence[Statement], new: Sequence[Statement]) -> Iterator[Edit]:
        """A definition that left its module counts against the statements that still look for it there."""
        present = set(map(owner_token, new))
        gone = {owner_token(s): s for s in reversed(old) if "." not in s.owner and s.owner != MODULE}
        for token, definition in gone.items():
            path, name = definition.path, definition.owner
            if token in present or path in self.head.files_with(rf"{name}\b"):
                continue
            for user in self.head.users(path, name):
                if self.moves(token) == token or any(re.match(rf"{token}\b", t) for t in user.tokens):
                    yield self._edit(
                        user, definition, self.head.why_parallel(user) or self._why([definition])
                    )

    def _edit(
        self, statement: Statement, subject: Statement, why: str | None, needs: Collection[str] = ()
    ) -> Edit:
        return Edit(statement, subject, why, frozenset(self.head.proof(statement)), frozenset(needs))

    def _why(self, old: Sequence[Statement]) -> str | None:
        return next(filter(None, map(self.base.why_parallel, old)), None)

    def _only_renames_variables(
        self, old: Sequence[tuple[str, ...]], new: Sequence[tuple[str, ...]], function: Statement
    ) -> bool:
        if list(map(len, old)) != list(map(len, new)):
            return False
        pairs = {pair for keys in zip(old, new, strict=True) for pair in zip(*keys, strict=True)}
        renamed = {(was, now) for was, now in pairs if was != now}
        one_to_one = len(pairs) == len(dict(pairs)) == len({now for _, now in pairs})
        if not one_to_one or not all(was[0] == now[0] == LOCAL for was, now in renamed):
            return False
        # A caller may pass a parameter by its old name. Callers of `forward` do not name it.
        callee = function.owner.removesuffix(".__init__").rpartition(".")[2].replace("forward", "")
        parameters = (was[1:] for was, now in renamed if now in function.tokens)
        return not any(self.head.files_with(f"{name}=", callee) for name in parameters)


def _deletions(
    removed: Sequence[Statement], added: Sequence[Statement]
) -> Iterator[tuple[Statement, frozenset[str]]]:
    """The removed statements that no added one stands for, with the layout words of a removed condition."""
    code = list(filter(_runs_anywhere, added))
    still_named = frozenset().union(*(statement.layout_words for statement in added))
    depth = None
    for statement in filter(_runs_anywhere, removed):
        if depth is not None and len(statement.block) > depth:
            continue  # It went with the statement that held it.
        needs = statement.layout_words - still_named if statement.tokens[0] == "If" else frozenset()
        devices = statement.reachable.devices
        replaced = any(new.block == statement.block and new.reachable.devices >= devices for new in code)
        depth = len(statement.block) if needs or not replaced else None
        if depth is not None:
            yield statement, needs


def _runs_anywhere(statement: Statement) -> bool:
    return statement.kind == "code" and len(statement.reachable.devices) > 0


def _nearest(statements: Sequence[Statement], index: int, block: tuple[str, ...]) -> Statement:
    """The statement that follows a gap in its block, or else precedes it, or else holds the block."""
    for depth in range(len(block), 0, -1) if statements[0].in_function else ():
        for side in (statements[index:], statements[:index][::-1]):
            for statement in takewhile(lambda s: s.block[:depth] == block[:depth], side):  # noqa: B023
                if len(statement.block) == depth and (statement.kind == "pass" or _runs_anywhere(statement)):
                    return statement
    return statements[0]
