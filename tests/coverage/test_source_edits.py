"""Renumbered coverage is what the edited file would have given, and the store returns only what it took."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.coverage.data import encode
from harness.gate.reuse import store
from harness.gate.reuse.source_edits import SourceEdit

BODIES = [
    "return 1",
    "return 2",
    "return (\n        1\n    )",
    "# Why.\n\n    return 1",
    "if N:\n        return 3\n    return 4",
    "return '''\n# a\n'''",
    "return '''\n# b\n'''",
    "return [n for n in\n        range(2)]",
    "'Nothing.'",
    "'Nothing.'\n    return 2",
    "pass",
    "yield 1",
    "return a",
]
HEADS = ["def f{}(a=0):", "def f{}(a=1):", "# Note.\ndef f{}(a=0):", "def f{}(\n    a=0,\n):"]
functions = st.tuples(st.sampled_from(HEADS), st.sampled_from(BODIES))


def source(parts):
    return "N = 1\n" + "".join(f"{head.format(n)}\n    {body}\n" for n, (head, body) in enumerate(parts))


def run(text):
    """The lines that ran, and what the first two functions gave."""
    lines, namespace, before = set(), {}, sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == "edited":
            lines.add(frame.f_lineno)
        return trace

    sys.settrace(trace)
    try:
        exec(compile(text, "edited", "exec"), namespace)
        results = [repr(namespace[name]()).partition(" at ")[0] for name in ("f0", "f2")]
    finally:
        sys.settrace(before)
    return encode(sorted(lines)), results


@given(st.lists(functions, min_size=3, max_size=3))
def test_whatever_is_reused_is_what_a_new_run_gives(parts):
    lines, results = run(before := source(parts))
    for position, (head, body) in enumerate(parts):
        for edited in [*((head, other) for other in BODIES), *((other, body) for other in HEADS)]:
            after = source([*parts[:position], edited, *parts[position + 1 :]])
            renumbered = SourceEdit.between(before.encode(), after.encode()).renumber(lines)
            if renumbered is not None:
                assert (renumbered, results) == run(after)
            elif position == 1 and edited[0] == head:
                assert "Nothing" in body + edited[1] or "yield" in body + edited[1], (
                    "a function that never ran has changed"
                )


@pytest.mark.parametrize("body", ["break", "return (", "nonlocal x", "\0"])
def test_an_error_in_a_function_that_never_ran_reaches_the_import(body):
    edit = SourceEdit.between(b"N = 1\ndef f():\n    return 1\n", f"N = 1\ndef f():\n    {body}\n".encode())
    assert edit.renumber("1 2") is None


def test_a_full_store_keeps_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 2500)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kept = store.Store()
    contents = [bytes(range(256)) * n + os.urandom(700) for n in range(4)]
    names = [kept.write(content) for content in contents]
    for age, name in enumerate(names):
        os.utime(kept.folder / "objects" / name, (age, age))
    assert kept.read(names[0]) == contents[0]
    kept.prune()
    assert kept.names("objects") == names[:1]
