"""The flat tensors that sharding and tensor fusion hand the optimiser in place of weights.

The recorder creates one `FlatTensors`, which learns where each weight lies as the optimiser meets them.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils.tensor_fusion_helper import ShardingGradView

from harness.patching import around

#: Sharding stage 3 names a rank's slice of a weight with this prefix.
SLICE = "slice@"


@dataclass(frozen=True)
class Segment:
    """The part of one weight that lies in a flat tensor. The rest of that tensor is others, or padding."""

    parameter: Any
    holder: str
    #: Where it starts in the flat tensor.
    offset: int
    #: Which elements of the flattened weight it is, or None for all of them.
    span: slice | None = None

    @property
    def shape(self) -> list[int]:
        return list(self.parameter.shape) if self.span is None else [self.span.stop - self.span.start]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)

    def of(self, flat: Any) -> Any:
        return flat[self.offset : self.end].reshape(self.shape)


class FlatTensors:
    def __init__(self, parameters: Iterable[Any]) -> None:
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._holders: dict[str, list[Segment]] = {}
        #: By the name of its parameter.
        self.segments: dict[str, Segment] = {}

        # Under `split_param` the optimiser gets a span of a padded buffer, under the weight's own name.
        @around(ShardingGradView, "assign_slice_grad")
        def note_span(assign: Any, view: Any, stand_in: Any) -> None:
            size = view._param_end - view._param_begin
            self._add_shard(stand_in.name, view._param, view._param_begin - view._index, size)
            assign(view, stand_in)

        @around(GroupShardedStage3, "_update_params")
        def note_slices(update: Any, model: Any) -> Any:
            for parameter in (sliced := update(model)):
                size = parameter.fw_storage.shape[0]
                self._add_shard(SLICE + parameter.name, parameter, model._rank * size, size)
            return sliced

    def inside(self, tensor: Any) -> list[Segment] | None:
        """What a tensor that the optimiser updates is made of, in order. None if it is no flat tensor."""
        if tensor.name in self._holders or tensor.name in self._parameters:
            return self._holders.get(tensor.name)
        if fused := sorted(self._views_of(tensor), key=lambda segment: segment.offset):
            self._add(tensor.name, fused)
        return self._holders.get(tensor.name)

    def updated_part(self, parameter: Any) -> Any:
        """The part of a weight that this rank's optimiser updates."""
        segment = self.segments.get(parameter.name)
        if segment is None or segment.span is None:
            return parameter
        if segment.holder.startswith(SLICE):
            return segment.of(parameter.fw_storage)
        return parameter.detach().flatten()[segment.span]

    def _views_of(self, buffer: Any) -> Iterable[Segment]:
        """Tensor fusion makes each weight a view of a buffer."""
        for parameter in self._parameters.values():
            offset = (parameter.data_ptr() - buffer.data_ptr()) // buffer.element_size()
            if parameter._is_initialized() and 0 <= offset < math.prod(buffer.shape):
                yield Segment(parameter, buffer.name, offset)

    def _add_shard(self, holder: str, parameter: Any, start: int, size: int) -> None:
        end = min(start + size, math.prod(parameter.shape))
        self._add(holder, [Segment(parameter, holder, 0, slice(start, end))] if start < end else [])

    def _add(self, holder: str, segments: list[Segment]) -> None:
        self._holders[holder] = segments
        self.segments |= {segment.parameter.name: segment for segment in segments}
