"""Finding the model's weights inside those that Paddle's qkv and ffn fusion pass puts in their place.

With ``FLAGS_enable_fused_ffn_qkv_pass`` the compiled program holds one weight for q, k and v, and one for
gate and up. The recorder cuts them apart again, so that the trace has the names of the unfused model.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from harness.errors import HarnessError
from harness.paddle.recorder.eager_taps import GradientTap


class FusedWeights:
    def __init__(self, fused: Any) -> None:
        """`fused` is what the pass returned, or None if it did not run."""
        fusions = (fusion for kind in (fused or {}).values() for fusion in kind)
        #: For each fused parameter, its parts' names with their columns in this rank's share of it.
        self._parts = {name: dict(_columns(parts)) for fusion in fusions for name, parts in fusion.items()}
        self._holders: dict[str, str] = {part: name for name, parts in self._parts.items() for part in parts}

    def holder(self, name: str) -> str:
        """The parameter of the compiled program that holds one of the model's."""
        return self._holders.get(name, name)

    def part(self, name: str, held: Any) -> Any:
        """A parameter's columns of a tensor that is shaped like its holder."""
        if name not in self._holders:
            return held
        return paddle.index_select(held, paddle.to_tensor(self._parts[self.holder(name)][name]), axis=-1)

    def by_part(self, take_gradient: GradientTap) -> GradientTap:
        """A tap that hands over a fused gradient part by part."""

        def take(name: str, gradient: Any, region: Any) -> Any:
            if name not in self._parts:
                return take_gradient(name, gradient, region)
            if region is not None:
                raise HarnessError(
                    "sharding cuts a weight that FLAGS_enable_fused_ffn_qkv_pass has fused, which the "
                    "recorder cannot place; turn one of the two off"
                )
            followed = [take_gradient(part, self.part(part, gradient), None) for part in self._parts[name]]
            if any(each is None for each in followed):
                return None
            order = np.argsort(np.concatenate(list(self._parts[name].values())))
            return paddle.index_select(paddle.concat(followed, axis=-1), paddle.to_tensor(order), axis=-1)

        return take


def _columns(parts: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Gate and up lie side by side. Each key head lies between its query heads and its value head."""
    groups = parts[1].local_num_head or 1
    widths = [part.local_shape[-1] // groups for part in parts]
    grid = np.arange(groups * sum(widths)).reshape(groups, -1)
    for part, columns in zip(parts, np.split(grid, np.cumsum(widths)[:-1], axis=1), strict=True):
        yield part.name, columns.reshape(-1)
