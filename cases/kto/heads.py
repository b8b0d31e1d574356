"""What a model hands to the sparse and fused heads, and the proof of which head then ran."""

from __future__ import annotations

import inspect
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import ParallelCrossEntropy
from paddlenlp.transformers.tensor_parallel_utils import FusedHeadAndCrossEntropy

from harness import Rank
from harness.paddle import work_around

from ..training import llama_config
from .settings import Head, Setup

#: Tokens in a chunk of the fused head. A batch takes several, and the last is short.
CHUNK = 19


def config_for(rank: Rank, setup: Setup) -> Any:
    config, head = llama_config(rank, setup.recipe), setup.head
    config.update(
        {
            "use_sparse_head_and_loss_fn": head.sparse,
            "use_fused_head_and_loss_fn": head.fused,
            "tie_word_embeddings": head.tied,
            "tensor_parallel_output": not head.gathered,
            "chunk_size": CHUNK,
            "max_sequence_length": setup.recipe.length,
        }
    )
    return config


def get_past_bugs(rank: Rank, setup: Setup, *more: str) -> None:
    """Apply the heads' workarounds and any `more`, but for the bug that the setup exposes."""
    work_around(rank, *{"B6", "B7", "B12", *more} - {setup.expose})


def operands(setup: Setup, hidden: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    """A sparse or fused head takes these in place of logits. No stock model returns them."""
    head = setup.head
    if not head.fused:
        return hidden, weight, bias
    return hidden, weight, bias, head.tied


def spy(setup: Setup) -> set[Head]:
    """Fills with the heads that score tokens from now on. Bias and tying show in the compared gradients."""
    seen: set[Head] = set()

    def saw(labels: Any, *, fused: bool, gathered: bool) -> None:
        # Every row has a prompt, so only a sparse head is spared the ignored label.
        sparse = bool((labels != 0).sum() == labels.size)
        seen.add(Head(sparse, fused, setup.head.bias, setup.head.tied, gathered))

    def before_cross_entropy(layer: Any, logits: Any, labels: Any) -> None:
        saw(labels, fused=False, gathered=logits.shape[-1] == setup.recipe.vocabulary)

    def before_fused(*arguments: Any) -> None:
        given = signature.bind(None, *arguments).arguments
        split = given["tensor_parallel_degree"] > 1 and given["tensor_parallel_output"]
        saw(given["labels"], fused=True, gathered=not split)

    signature = inspect.signature(FusedHeadAndCrossEntropy.forward)
    _precede(paddle.nn.CrossEntropyLoss, "forward", before_cross_entropy)
    _precede(ParallelCrossEntropy, "forward", before_cross_entropy)
    _precede(FusedHeadAndCrossEntropy, "apply", before_fused)
    return seen


def _precede(owner: Any, name: str, look: Any) -> None:
    original = getattr(owner, name)

    def looked(*arguments: Any) -> Any:
        look(*arguments)
        return original(*arguments)

    setattr(owner, name, looked)
