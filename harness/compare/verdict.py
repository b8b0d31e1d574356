"""The outcome of a comparison, as plain values."""

import math
from dataclasses import dataclass
from typing import Literal

TOO_NOISY = "is too noisy to judge"


@dataclass(frozen=True)
class Check:
    """One tensor at one step."""

    name: str
    step: int
    #: The largest absolute difference from the baseline, or between two copies.
    error: float = 0.0
    allowed: float = 0.0
    #: The largest absolute value in the baseline's tensor.
    scale: float = 0.0
    #: Why the tensor cannot be judged by its error: it is missing, has another shape, is too noisy...
    problem: str | None = None
    #: The ranks whose values are out of tolerance.
    ranks: tuple[int, ...] = ()
    #: Both values, where the tensor is a single number.
    value: float | None = None
    baseline_value: float | None = None
    #: For a gradient in half precision: the largest share of its allowance that a factor or the norm of the
    #: error takes.
    fit_ratio: float = 0.0

    @property
    def too_noisy(self) -> bool:
        return self.problem is not None and self.problem.startswith(TOO_NOISY)

    @property
    def differs(self) -> bool:
        return self.error > self.allowed

    @property
    def passed(self) -> bool:
        return self.problem is None and self.error <= self.allowed

    @property
    def ratio(self) -> float:
        """The share of its allowance that the error takes."""
        if self.allowed:
            return max(self.error / self.allowed, self.fit_ratio)
        return math.inf if self.error else 0.0


@dataclass(frozen=True)
class Verdict:
    """Whether a run computed what its baseline computed."""

    layout: str
    baseline_layout: str = "single"
    tolerances: Literal["measured", "fixed"] = "fixed"
    #: In execution order.
    checks: tuple[Check, ...] = ()
    #: Why the comparison as a whole shows nothing.
    problem: str | None = None
    #: What the numbers say about the cause.
    diagnosis: tuple[str, ...] = ()

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if not check.passed)

    @property
    def first(self) -> Check | None:
        """The first failure in execution order."""
        return next((check for check in self.checks if not check.passed), None)

    @property
    def worst(self) -> Check | None:
        return max(self.checks, key=lambda check: (check.ratio, check.allowed), default=None)

    @property
    def passed(self) -> bool:
        return bool(self.checks) and self.problem is None and self.first is None
