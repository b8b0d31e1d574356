"""The parallel statements of a body of source files.

A statement is parallel if

- its function names a collective, fleet, a mesh, a rank or a parallel setting, or its class's head does;
- its function is called with such a name among its arguments, or under a parallel setting's ``if``; or
- it is outside any function, and names such a thing or assigns a name that a parallel function reads.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from harness.coverage.parallel import vocabulary
from harness.coverage.parallel.statements import Statement, read_statements
from harness.coverage.parallel.tokens import ATTRIBUTE, GLOBAL
from harness.errors import HarnessError


class Package:
    """Files by their path from the import root, or from above ``src/``. Each is parsed when it is needed."""

    def __init__(self, paths: Collection[str], read: Callable[[str], bytes]) -> None:
        self.paths = frozenset(paths)
        self._read = cache(read)
        self.statements = cache(self._statements)
        self.users = cache(self._users)

    @classmethod
    def in_folder(cls, root: Path, paths: Collection[str]) -> Package:
        return cls(paths, lambda path: (root / path).read_bytes())

    def parallel_statements(self) -> Iterator[Statement]:
        for path in sorted(self.paths):
            yield from filter(self.why_parallel, self.statements(path))

    def why_parallel(self, statement: Statement) -> str | None:
        """The reason in a few words, or None if the statement is not parallel."""
        if statement.parallel_name:
            return f"names {statement.parallel_name}"
        name = _defined_name(statement).removesuffix(".__init__")
        for user in self.users(statement.path, name) if name else ():
            if not statement.in_function and user.parallel_name:
                return f"is read by {user.owner}"
            # Many classes have a method of the same name.
            in_reach = "." not in name or user.owner.startswith(f"{name.rpartition('.')[0]}.")
            if in_reach and any(_refers(token, statement.path, name) for token in user.parallel_calls):
                return f"is called in parallel by {user.owner}"
        return None

    def proof(self, statement: Statement) -> set[tuple[str, int]]:
        """The lines, by file, of which one must run. Importing a constant proves nothing; using it does."""
        name = None if statement.in_function else _defined_name(statement)
        users = self.users(statement.path, name) if name else []
        proving = [user for user in users if user.parallel_name] or users or [statement]
        return {(each.path, line) for each in proving for line in each.proof}

    def files_with(self, *patterns: str) -> list[str]:
        """The files in which each of these regular expressions matches at the start of a word."""
        # A plain search for the first word is many times faster than a regular expression.
        word = re.split(r"\W", patterns[0])[0].encode()
        texts = ((path, text) for path in sorted(self.paths) if word in (text := self._read(path)))
        return [path for path, text in texts if all(re.search(rf"\b{p}".encode(), text) for p in patterns)]

    def _statements(self, path: str) -> list[Statement]:
        try:
            return read_statements(path, self._read(path))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise HarnessError(f"{path} cannot be parsed ({error}): mend it") from None

    def _users(self, path: str, name: str) -> list[Statement]:
        """The statements in functions that use a name of the file, such as ``split`` or ``Layer.axis``."""
        last = name.rpartition(".")[2]
        # Any object may have an attribute of this name, so only a parallel one is followed to other files.
        paths = (
            [path] if "." in name and not vocabulary.parallel_name([last]) else self.files_with(rf"{last}\b")
        )
        return [
            statement
            for each in paths
            for statement in self.readable(each)
            if statement.in_function
            and any(_refers(token, path, name) for token in statement.tokens if last in token)
        ]

    def readable(self, path: str) -> list[Statement]:
        """No statements for a file that is absent or is not Python, such as a template."""
        try:
            return self.statements(path) if path in self.paths else []
        except HarnessError:
            return []


def _defined_name(statement: Statement) -> str:
    """The function that a statement is in, or the name that it assigns in a module or a class."""
    if statement.in_function or statement.assigns is None:
        return statement.owner if statement.in_function else ""
    in_class = "ClassDef.body" in statement.block
    return f"{statement.owner}.{statement.assigns}" if in_class else statement.assigns


def _refers(token: str, path: str, name: str) -> bool:
    if "." in name:
        return token.startswith((ATTRIBUTE, GLOBAL)) and token.endswith(f".{name.rpartition('.')[2]}")
    # The name may be imported from its module, or from a package above that passes it on.
    homes = "|".join(map(re.escape, PurePosixPath(path).with_suffix("").parts))
    return bool(re.match(rf"{GLOBAL}(.*\.)?({homes})\.{name}\b", token))
