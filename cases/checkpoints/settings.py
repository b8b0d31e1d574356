"""What a checkpoint case loads, and how it saves."""

from __future__ import annotations

from dataclasses import dataclass

from ..recipe import Recipe

#: Grouped-query attention makes a fused qkv's three parts unequal. Accumulation makes a resumed run skip.
SMALL = Recipe(vocabulary=52, hidden=48, intermediate=44, heads=4, length=10, batch=6, accumulation=2)
KEY_HEADS = 2


@dataclass(frozen=True)
class Finetune:
    fused: bool = False
    lora: bool = False
    #: The Trainer's ``unified_checkpoint``. Without it, each rank saves its own files.
    unified: bool = False
    #: The pretrained model has a file for each weight.
    small_files: bool = False
    recipe: Recipe = SMALL
