"""Jobs that need no other process, run one rank after another."""

import tempfile
from pathlib import Path

import numpy as np

from harness import Layout
from harness.compare.judge import judge
from harness.rank import recording
from harness.trace.reader import read_trace


def values(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def record(folder, job, layout="single", **options):
    for index in range(Layout.parse(layout).world_size):
        with recording(folder, index, layout, scratch=folder, **options) as rank:
            job(rank)
    return read_trace(folder, verify=True)


def compare(job, layout, *, baseline=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        expected = record(Path(folder, "single"), baseline or job)
        return judge(expected, record(Path(folder, "other"), job, layout), **options)


def is_parallel(rank):
    return rank.world_size > 1


def tp_slice(rank, whole, axis=0):
    return np.array_split(whole, rank.layout.tp, axis)[rank.coordinates["tp"]]


def training(rank, wrong=lambda rank, name, step, value: value):
    """Three steps of a made-up model. `wrong` may change what a parallel run records."""
    for step in range(3):
        tensors = {"input ids": np.arange(6) + step, "loss": np.float32(2.5 - step / 2)}
        for at, name in enumerate(("grad head", "grad norm", "grad embedding")):
            tensors[name] = values(6, 8, seed=10 * step + at)
            tensors[name.replace("grad", "weight")] = values(6, 8, seed=100 + 10 * step + at)
        tensors["grad_norm"] = np.float32(12)
        for name, value in tensors.items():
            value = wrong(rank, name, step, value) if is_parallel(rank) else value
            if value is not None and name.endswith("head"):
                rank.record(name, tp_slice(rank, value, 1), step=step, split={"tp": 1})
            elif value is not None:
                rank.record(name, value, step=step)


def faulty(target, change, *, step=0):
    """`training`, with ``change(rank, value)`` applied to one tensor."""

    def wrong(rank, name, at, value):
        return change(rank, value) if (name, at) == (target, step) else value

    return lambda rank: training(rank, wrong)
