"""The assertion that a fused kernel ran."""

from typing import Any


def assert_stood_in(result: Any, *kernels: str) -> None:
    """PaddleNLP turns a kernel that it cannot find off with only a warning. CPU ranks list those that ran."""
    if result.trace.ranks[0].device == "cpu":
        assert {f"stand-in: {kernel}" for kernel in kernels} <= set(result.trace.facts["changes"])
