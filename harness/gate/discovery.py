"""Which of a checkout's files may hold cases, found by reading them.

pytest's own search skips whatever `testpaths`, `norecursedirs` or `--ignore` leave out. Importing every test
file instead takes minutes in a large project, and needs all that those files import. So the gate looks for
the marker and the fixtures, and follows them through the fixtures, base classes and helpers that use them.
"""

import ast
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import entry_points
from pathlib import Path

from harness.coverage.patch.checkout import Checkout

_FIXTURES = {"parity", "launch"}
_MARKERS = {"multigpu", "multigpu_known_bug", "known_bug"}
_DEFAULT_PATTERNS = ("test_*.py", "*_test.py")
#: What can make a case of a test that names nothing of ours.
_FOR_EVERY_TEST = {
    *("pytest_collection_modifyitems", "pytest_itemcollected", "pytest_generate_tests"),
    *("pytest_pycollect_makeitem", "autouse"),
}


def case_files(checkout: Checkout, python_files: Sequence[str]) -> list[Path]:
    def is_test(file: Path) -> bool:
        patterns = (*python_files, *_DEFAULT_PATTERNS)
        return any(fnmatchcase(str(file), f"*/{p}") if "/" in p else file.match(p) for p in patterns)

    own = [checkout.root / path for path in sorted(checkout.files) if path.endswith(".py")]
    texts = {file: file.read_text("utf-8", "replace") for file in (*own, *_plugins()) if file.is_file()}
    tests = set(filter(is_test, own))
    #: For each file that uses our marker or fixtures, the names through which other files can too.
    found: dict[Path, set[str]] = {}
    settled = False
    while not settled:
        settled = True
        for file, text in texts.items():
            names = _names_that_lead_to_a_case(file, text, set(_visible(file, text, found, tests)))
            if names != found.get(file) and names is not None:
                found[file], settled = names, False
    return [file for file in own if file in tests and file in found]


def _plugins() -> Iterator[Path]:
    """Installed plugins can have fixtures that use ours. Reading pytest's settings has imported them."""
    for entry in entry_points(group="pytest11"):
        if entry.name != "multigpu" and (file := getattr(sys.modules.get(entry.module), "__file__", None)):
            yield Path(file)


def _visible(file: Path, text: str, found: Mapping[Path, set[str]], tests: Collection[Path]) -> Iterator[str]:
    """The names that `file` can import, or that pytest hands to it. A fixture's name starts with a colon."""
    for other, names in found.items():
        module = other.parent.name if other.stem == "__init__" else other.stem
        if other == file or module in text:
            yield from (name.lstrip(":") for name in names if name != ":*")
            yield f"{module}.*"
        if other not in tests and (other.name != "conftest.py" or file.is_relative_to(other.parent)):
            yield from (name[1:] for name in names if name[0] == ":" and (name != ":*" or file in tests))


def _names_that_lead_to_a_case(file: Path, text: str, visible: set[str]) -> set[str] | None:
    """None if the file has nothing to do with cases."""
    if "*" in visible:
        return set()
    if not any(name.removesuffix(".*") in text for name in (*_FIXTURES, *_MARKERS, *visible)):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.lstrip("\ufeff"))
    except (SyntaxError, ValueError, RecursionError):
        # pytest will say what is wrong with it.
        return set() if visible or re.search(r"mark\.multigpu|[(,]\s*(parity|launch)\b", text) else None
    by_name = "fixture" in text  # As in `request.getfixturevalue("parity")` and `usefixtures`.
    users = [node for node in tree.body if not _mentions(node, by_name).isdisjoint(_MARKERS | visible)]
    return {name for node in users for name in _defined(node, visible)} if users else None


def _mentions(root: ast.stmt, by_name: bool) -> set[str]:
    """The names in a statement. A request for one of our fixtures reads as the marker, which it implies."""
    names: set[str] = set()
    for node in ast.walk(root):
        match node:
            case ast.Name(name) | ast.Attribute(attr=name) | ast.arg(name) | ast.alias(name):
                names.add(name)
            case ast.Constant(str(text)):
                names.add("multigpu" if by_name and text in _FIXTURES else text)
            case ast.ImportFrom(str(module), [ast.alias("*")]):
                names.add(f"{module.rpartition('.')[2]}.*")
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                if any(arg.arg in _FIXTURES for arg in (*node.args.args, *node.args.kwonlyargs)):
                    names.add("multigpu")
    return names - {"*"}


def _defined(root: ast.stmt, visible: set[str]) -> Iterator[str]:
    match root:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            decorators = " ".join(map(ast.unparse, root.decorator_list))
            yield root.name
            if "fixture" in decorators:
                yield ":" + next(iter(re.findall(r"name='(\w+)'", decorators)), root.name)
            if not _FOR_EVERY_TEST.isdisjoint([root.name, *re.findall(r"\w+", decorators)]):
                yield ":*"
        case ast.ImportFrom(names=aliases):
            for alias in aliases:
                names = (
                    visible if alias.name == "*" else [alias.asname or alias.name] * (alias.name in visible)
                )
                # A conftest.py often imports its fixtures.
                yield from (f":{name}" for name in names if name.isidentifier())
        case ast.Assign() | ast.AnnAssign():
            stored = (n for n in ast.walk(root) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            yield from (name.id for name in stored if name.id != "pytestmark")
        case _:
            for inner in ast.iter_child_nodes(root):
                if isinstance(inner, ast.stmt):
                    yield from _defined(inner, visible)
