"""A row of the table of twins."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..recipe import Recipe


@dataclass(frozen=True)
class Twin:
    """One launch of an upstream case. Twins of equal `family` and `recipe` share a baseline."""

    #: The function in ``scripts/distribute/ci_case_auto.sh``.
    upstream: str
    layout: str
    recipe: Recipe
    #: Config flags that turn a fused kernel on. The baseline has none of these, nor of the next three.
    kernels: str = ""
    schedule: str = "1F1B"
    #: Trainer arguments that change how a step is run and not its result.
    switches: Mapping[str, Any] = field(default_factory=dict)
    #: Paddle's flags that the case exports.
    flags: Mapping[str, Any] = field(default_factory=dict)
    #: The layout under which the plain Trainer writes the checkpoint that this twin resumes.
    saved_under: str = ""
    workarounds: str = ""
    #: A `known_bug` mark.
    bug: Any = None

    @property
    def family(self) -> str:
        return self.upstream.removeprefix("llm_").partition("_")[0]

    @property
    def id(self) -> str:
        return "-".join([*(self.bug.args if self.bug else ()), self.upstream, self.layout])
