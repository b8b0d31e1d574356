"""Digests of training samples, which show whether two runs read the same data."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def sample_digest(sample: Any, crc: int = 0) -> int:
    if hasattr(sample, "numpy"):
        sample = sample.numpy()
    if isinstance(sample, np.ndarray | np.generic):
        return zlib.crc32(sample.tobytes(), crc)
    if isinstance(sample, str | int | float):
        return zlib.crc32(repr(sample).encode(), crc)
    fields = sample if isinstance(sample, Mapping | Sequence) else getattr(sample, "__dict__", {})
    for value in fields.values() if isinstance(fields, Mapping) else fields:
        crc = sample_digest(value, crc)
    return crc
