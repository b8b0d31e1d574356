"""Giving a run other random numbers than its job asks for, to see which weights change.

The patches are installed before the job starts, in a run that ends before it trains.
"""

import numbers
import random
from typing import Any

import numpy as np
import paddle

from harness.patching import around

_SHIFT = 0x5EED


def shift_seeds() -> None:
    """Shift the generators that ``set_seed`` seeds: Paddle's, NumPy's global one and Python's."""

    def shifted(original: Any, *arguments: Any, **keywords: Any) -> Any:
        seed = next(iter((*arguments, *keywords.values())), None)
        return original(int(seed) ^ _SHIFT if isinstance(seed, numbers.Integral) else seed)

    for module in (paddle, np.random, random):
        around(module, "seed")(shifted)
        # A job that sets no seed would find the state that its warm server had.
        module.seed(0)
