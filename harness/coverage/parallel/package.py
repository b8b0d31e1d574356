"""The parallel statements of a body of source files.

A statement is parallel if

- its function names a collective, fleet, a mesh, a rank or a parallel setting, or its class's head does;
- it uses a function, a method of its class or a module's constant that names such a thing;
- its function is called with such a name among its arguments, or under a parallel setting's ``if``; or
- it is outside any function, and names such a thing or assigns a name that a parallel function reads.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

from harness.coverage.parallel import vocabulary
from harness.coverage.parallel.statements import Statement, read_statements
from harness.coverage.parallel.tokens import ATTRIBUTE, GLOBAL, LOCAL, module_name
from harness.errors import HarnessError


class Package:
    """Files by their path from the import root, or from above ``src/``. Each is parsed when it is needed."""

    def __init__(self, paths: Collection[str], read: Callable[[str], bytes]) -> None:
        self.paths = frozenset(paths)
        self._read = cache(read)
        self.statements = cache(self._statements)
        self.users = cache(self._users)
        self._definitions = cache(lambda path: {each.owner: each for each in reversed(self.readable(path))})
        self._modules = {GLOBAL + module_name(path): path for path in paths}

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
        for used in self._used_by(statement):
            if used.parallel_name and used.tokens[0] != "ClassDef":
                return f"uses {used.owner}"
        if not statement.in_function:
            readers = (reader for reader in self._readers(statement) if reader.parallel_name)
            return next((f"is read by {reader.owner}" for reader in readers), None)
        name = statement.owner.removesuffix(".__init__")
        for user in self.users(statement.path, name):
            # Many classes have a method of the same name.
            in_reach = "." not in name or user.owner.startswith(f"{name.rpartition('.')[0]}.")
            if in_reach and any(_refers(token, statement.path, name) for token in user.parallel_calls):
                return f"is called in parallel by {user.owner}"
        return None

    def proof(self, statement: Statement) -> set[tuple[str, int]]:
        """The lines, by file, of which one must run. Importing a constant proves nothing; using it does."""
        readers = [] if statement.in_function else self._readers(statement)
        proving = [reader for reader in readers if reader.parallel_name] or readers or [statement]
        return {(each.path, line) for each in proving for line in each.proof}

    def files_with(self, *patterns: str) -> list[str]:
        """The files in which each of these regular expressions matches at the start of a word."""
        # A plain search for the first word is many times faster than a regular expression.
        word = re.split(r"\W", patterns[0])[0].encode()
        texts = ((path, text) for path in sorted(self.paths) if word in (text := self._read(path)))
        return [path for path, text in texts if all(re.search(rf"\b{p}".encode(), text) for p in patterns)]

    def readable(self, path: str) -> list[Statement]:
        """No statements for a file that is absent or is not Python, such as a template."""
        try:
            return self.statements(path) if path in self.paths else []
        except HarnessError:
            return []

    def _statements(self, path: str) -> list[Statement]:
        try:
            return read_statements(path, self._read(path))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise HarnessError(f"{path} cannot be parsed ({error}): mend it") from None

    def _used_by(self, statement: Statement) -> Iterator[Statement]:
        """The first statement of each definition in the package that a statement names."""
        for before, token in pairwise(("", *statement.tokens)):
            module, _, name = token.rpartition(".")
            path = self._modules.get(module)
            if before == f"{LOCAL}self" and token.startswith(ATTRIBUTE):
                path, name = statement.path, statement.owner.rpartition(".")[0] + token
            if path and (definition := self._definitions(path).get(name)):
                yield definition

    def _readers(self, constant: Statement) -> list[Statement]:
        """The statements in functions that read what a statement assigns, also through other constants."""
        found, pending = {constant: None}, [constant]
        for each in pending:
            prefix = f"{each.owner}." if "ClassDef.body" in each.block else ""
            users = [user for name in each.assigns for user in self.users(each.path, prefix + name)]
            pending += [user for user in users if not user.in_function and user not in found]
            found.update(dict.fromkeys(users))
        return [statement for statement in found if statement.in_function]

    def _users(self, path: str, name: str) -> list[Statement]:
        """The statements that use a name of the file, such as ``split`` or ``Layer.axis``."""
        last = name.rpartition(".")[2]
        # Any object may have an attribute of this name, so only a parallel one is followed to other files.
        local = "." in name and not vocabulary.parallel_name([last])
        return [
            statement
            for each in ([path] if local else self.files_with(rf"{last}\b"))
            for statement in self.readable(each)
            if any(_refers(token, path, name) for token in statement.tokens if last in token)
        ]


def _refers(token: str, path: str, name: str) -> bool:
    if "." in name:
        return token.startswith((ATTRIBUTE, GLOBAL)) and token.endswith(f".{name.rpartition('.')[2]}")
    # The name may be imported from its module, or from a package above that passes it on.
    home = re.match(rf"{GLOBAL}(.+?)\.{name}(\.|$)", token)
    return home is not None and f".{home[1]}." in f".{module_name(path)}."
