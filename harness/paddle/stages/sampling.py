"""What a job's own sampler or stream gives each rank, and the order that a comparison needs instead."""

import copy
import random
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import paddle

from harness import changes
from harness.errors import HarnessError
from harness.rank import Rank
from harness.recording.samples import sample_digest
from harness.trace.facts import Epoch

#: How much of an epoch is read. A stream's rows have to be made, and a sampler's are only numbers.
_MAX_BATCHES, _MAX_STREAM_BATCHES = 2048, 256


def watch_data(rank: Rank, loader: Any) -> None:
    """Have the comparison check an epoch of a ``DataLoader`` or of a batch sampler, which is left as it was.

    Ranks of one model must read the same rows, and data-parallel ranks different ones. Together they must
    read what one card reads, in equally many batches.
    """
    # Nobody judges a calibration run. PaddleNLP's distributed loader reads on one rank of each model.
    if rank.probe.perturbation or not vars(loader).get("_need_data", True):
        return
    loader = vars(loader).get("_dataloader", loader)
    if isinstance(getattr(loader, "dataset", None), paddle.io.IterableDataset):
        _watch_stream(rank, loader)
    elif (sampler := getattr(loader, "batch_sampler", loader)) is not None:
        batches = _read(sampler, _MAX_BATCHES)
        length = len(sampler) if isinstance(sampler, Sized) else None
        drop_last = bool(getattr(sampler, "drop_last", False))
        if batches is not None:
            numbers = tuple(tuple(map(_row_number, batch)) for batch in batches)
            rank.observe(Epoch(numbers, len(batches) < _MAX_BATCHES, length, drop_last))


def ordered_sampler(trainer: Any, own: Any) -> Any:
    """The Trainers shuffle, each in its own way. This reads whole global batches in order."""
    arguments, dataset = trainer.args, trainer.train_dataset
    rows, accumulation = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
    step_rows = rows * arguments.dataset_world_size * accumulation
    if len(dataset) < step_rows:
        raise HarnessError(f"one step reads {step_rows} samples, and the data set has only {len(dataset)}")
    ordered = paddle.io.DistributedBatchSampler(
        range(len(dataset) - len(dataset) % step_rows),
        rows,
        arguments.dataset_world_size,
        arguments.dataset_rank,
    )
    if getattr(arguments, "enable_auto_parallel", False):
        # AutoTrainer reads all the micro-batches of a step at once.
        ordered._acc_steps = accumulation
    elif _starts_alike(own, ordered, arguments.max_steps * accumulation):
        # A sampler that reads this order stays, and so does its way of resuming.
        return own
    changes.note("override", "the training set is read in order, in whole global batches")
    return ordered


def _starts_alike(own: Any, ordered: Any, count: int) -> bool:
    fixed = getattr(own, "shuffle", True) is False
    return fixed and 0 < count <= len(ordered) and _read(own, count) == list(islice(ordered, count))


def _watch_stream(rank: Rank, loader: Any) -> None:
    size = getattr(loader.batch_sampler, "batch_size", 1)
    try:
        stream = copy.deepcopy(loader.dataset)
    except Exception:
        changes.note(
            "override", "the stream cannot be copied, so only the rows that are trained on are checked"
        )
        return
    with _random_state_kept():
        rows = [sample_digest(row) for row in islice(stream, _MAX_STREAM_BATCHES * size)]
    batches = tuple(tuple(rows[start : start + size]) for start in range(0, len(rows), size))
    drop_last = bool(getattr(stream, "drop_last", False) or getattr(loader, "drop_last", False))
    rank.observe(Epoch(batches, len(batches) < _MAX_STREAM_BATCHES, None, drop_last))


def _read(sampler: Iterable[Any], count: int) -> list[list[Any]] | None:
    """The first batches of a copy, since a sampler counts its epochs. None if reading would use it up."""
    if isinstance(sampler, Iterator):
        return None
    with _random_state_kept():
        return [list(batch) for batch in islice(copy.copy(sampler), count)]


def _row_number(index: Any) -> int:
    return int(index) if isinstance(index, int | np.integer) else sample_digest(index)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), paddle.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        paddle.set_rng_state(states[2])
