"""What a case trains, apart from its layout. Layouts with equal recipes share one baseline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

#: Trainer arguments for 16-bit weights with float32 master weights, and for float32 gradients as well.
O2 = {"fp16_opt_level": "O2"}
MASTER_GRADIENTS = {**O2, "amp_master_grad": True}


@dataclass(frozen=True)
class Recipe:
    # No two of these are equal, whole or cut in two or four, so a swapped axis cannot go unseen.
    vocabulary: int = 132
    hidden: int = 80
    intermediate: int = 120
    heads: int = 8
    length: int = 28
    layers: int = 2

    #: The global micro-batch. Under dp2 a rank's share is odd.
    batch: int = 6
    accumulation: int = 1
    steps: int = 2
    #: The largest gradient norm; 0 for no clipping.
    clip: float = 0.0
    precision: str = "float32"
    #: Pad each row of text after a length of its own.
    uneven: bool = False

    #: More fields for the model's config.
    config: Mapping[str, Any] = field(default_factory=dict)
    #: More fields for the Trainer's arguments.
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return self.batch * self.accumulation * self.steps
