"""Assertions that several folders' half-precision cases share."""

from typing import Any


def assert_master_weights(result: Any) -> None:
    """Every weight that got a gradient was also compared as its float32 master weight."""
    names = {check.name for check in result.verdict.checks}
    trained = [name.removeprefix("grad ") for name in names if name.startswith("grad ")]
    assert trained
    assert {f"weight {name} (master)" for name in trained} <= names
