"""Measures how far the optimiser moves each weight. A fault in too small an update could not be seen."""

from typing import Any

import numpy as np

from harness.rank import Rank

#: An update's size is taken from this many evenly spaced elements.
_SAMPLE = 1024


class UpdateSizes:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._before: dict[str, Any] = {}
        self._largest: dict[str, float] = {}

    def before(self, name: str, weight: Any) -> None:
        self._before[name] = _sample(weight)

    def after(self, name: str, weight: Any) -> None:
        if name in self._before:
            size = np.nan_to_num(np.abs(_sample(weight) - self._before.pop(name))).max(initial=0)
            self._largest[name] = max(self._largest.get(name, 0.0), float(size))

    def declare(self) -> None:
        self._rank.declare("update_sizes", self._largest)


def _sample(weight: Any) -> Any:
    flat = weight.detach().flatten()
    return flat[:: len(flat) // _SAMPLE | 1].astype("float64").numpy()
