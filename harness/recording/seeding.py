"""The weights and gradients that every run of a comparison shares."""

import math
import zlib

import numpy as np

from harness.rank import Rank
from harness.trace.arrays import Array

#: The size of one rounding error, relative to the value.
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
#: The share of values that may be nudged in half precision. It is enough to make every later rounding fall
#: differently, as another layout does. Nudging them all would move the results several times as far.
_NUDGED_IN_HALF = 1 / 32


def seeded_weight(
    rank: Rank, name: str, shape: tuple[int, ...], seed: int, dtype: str, precision: str
) -> Array:
    """Values that keep activations near 1 at any width, with no gain of exactly 1 and no bias of 0.

    In a calibration run, each is nudged by a rounding error of `precision`.
    """
    key = [rank.seed, seed, zlib.crc32(name.encode())]
    noise = np.random.default_rng(key).standard_normal(shape, np.float32)
    if len(shape) < 2:
        drawn = 0.1 * noise + ("bias" not in name.rpartition(".")[2])
    else:
        drawn = np.divide(noise, math.sqrt(shape[0] if len(shape) == 2 else math.prod(shape[1:])), noise)
    whole = np.asarray(drawn, "float64" if dtype == "float64" else "float32")
    return nudged(rank, whole, key, precision) if rank.probe.perturbation else whole


def nudged(rank: Rank, values: Array, key: list[int], precision: str) -> Array:
    """A calibration run's weight: each value is moved by a rounding error of `precision`, or left."""
    precision = rank.probe.precision or precision
    generator = np.random.default_rng([*key, rank.probe.perturbation])
    signs = generator.integers(-1, 2, values.shape, np.int8)
    if precision in ("float16", "bfloat16"):
        signs *= generator.random(values.shape, np.float32) < _NUDGED_IN_HALF
    return np.asarray(values + values * signs * values.dtype.type(EPSILON[precision]))


def shared_gradient(rank: Rank, name: str, step: int, shape: tuple[int, ...]) -> Array | None:
    """The whole gradient to apply in place of the rank's own: the baseline's, or one drawn from the seed."""
    if rank.probe.stock_gradients:
        rank.declare("stock_gradients", True)
        generator = np.random.default_rng([rank.seed, zlib.crc32(f"grad {name}".encode()), step])
        return np.asarray(0.01 * generator.standard_normal(shape, np.float32))
    followed = rank.followed(f"grad {name}", step)
    return followed if followed is not None and followed.shape == shape else None
