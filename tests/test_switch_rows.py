"""The stored rows of cases/switches cover what they claim to."""

import ast
import importlib.util
import itertools
from pathlib import Path

from cases.switches.generate import allowed
from cases.switches.space import LAYOUTS, LEFT_OUT, NEEDS, Row, stored_rows

STORED = stored_rows()


def smallest_row(layout, words):
    on = {*words, *(["accumulation"] if "vpp" in layout else [])}
    while needed := {need for word in on for need in NEEDS[word].split() if need in NEEDS} - on:
        on |= needed
    return Row(layout, frozenset(on))


def test_every_row_is_allowed():
    assert all(row.on <= NEEDS.keys() and allowed(row) for row in STORED)


def test_every_switch_meets_every_layout_that_it_can():
    possible = {
        pair for pair in itertools.product(LAYOUTS, NEEDS) if allowed(smallest_row(pair[0], pair[1:]))
    }
    assert possible <= {(row.layout, word) for row in STORED for word in row.on}


def test_every_two_switches_that_can_go_together_meet():
    pairs = itertools.combinations(sorted(NEEDS), 2)
    possible = {pair for pair in pairs if any(allowed(smallest_row(layout, pair)) for layout in LAYOUTS)}
    assert possible <= {pair for row in STORED for pair in itertools.combinations(sorted(row.on), 2)}


def test_every_flag_that_the_trainer_accepts_is_listed():
    source = Path(importlib.util.find_spec("paddlenlp").origin).parent / "trainer" / "training_args.py"
    # Each check reads `if x not in [...]`. The first three are fleet's, and the rest are auto-parallel's.
    checks = [
        node
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Compare) and ast.unparse(node).startswith("x not in [")
    ]
    checks.sort(key=lambda check: check.lineno)
    accepted = {
        f"{config}:{flag}"
        for config, check in zip(("pipeline", "tensor", "sharding"), checks, strict=False)
        for flag in ast.literal_eval(check.comparators[0])
    }
    assert accepted == {word for word in (*NEEDS, *LEFT_OUT) if ":" in word}
