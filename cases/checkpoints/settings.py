"""What a checkpoint case loads, and how it saves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..recipe import Recipe

#: Grouped-query attention makes a fused qkv's three parts unequal. Accumulation makes a resumed run skip.
SMALL = Recipe(vocabulary=52, hidden=48, intermediate=44, heads=4, length=10, batch=6, accumulation=2)
#: AutoTrainer updates after each micro-batch when an epoch has no more steps than that (B22).
AUTO = replace(SMALL, accumulation=1)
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


@dataclass(frozen=True)
class Resume:
    """A run in two halves. The Trainer's arguments here change no result, so the baseline has none."""

    layout: str
    resumed_under: str
    recipe: Recipe
    #: A pattern for the name of a file that only this format has.
    file: str
    #: For both halves, for the one that saves, and for the one that resumes.
    switches: Mapping[str, Any] = field(default_factory=dict)
    first: Mapping[str, Any] = field(default_factory=dict)
    then: Mapping[str, Any] = field(default_factory=dict)
    #: No rank of the second half can read all the files.
    machines: bool = False
