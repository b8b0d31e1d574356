"""The weights that a Trainer's models start from."""

import zlib
from typing import Any

import paddle

from harness.paddle.model.weights import is_seeded, report_initialisation, seed_weights
from harness.rank import Rank


def settle_weights(rank: Rank, trainer: Any) -> None:
    """Keep what was loaded and seed what is random, in the trained model and in any reference."""
    precision = "bfloat16" if trainer.args.bf16 else "float16" if trainer.args.fp16 else None
    if precision:
        rank.declare("precision", precision)
    others = [(zlib.crc32(name.encode()), held) for name, held in sorted(vars(trainer).items())]
    settled: set[int] = set()
    for seed, model in [(0, trainer.model_wrapped), *others]:
        if not isinstance(model, paddle.nn.Layer) or not settled.isdisjoint(map(id, model.parameters())):
            continue
        settled.update(map(id, model.parameters()))
        if is_seeded(model):
            report_initialisation(rank, model)
        elif rank.probe.survey or rank.probe.reseeded_digests or rank.probe.random_weights is not None:
            seed_weights(rank, model, seed=seed, precision=precision, keep_loaded=True)
