"""Records the state that no optimiser updates: buffers and frozen weights, from the step that changes them.

Those that never change are left out, since two classes of one model may keep different constant tables.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from harness.paddle.model.naming import buffer_names
from harness.paddle.model.partitioning import Weight, local, mesh_region, place_weights
from harness.paddle.model.topology import gather_objects
from harness.rank import Rank
from harness.recording.regions import Region

#: A batch norm keeps these as frozen weights. They are recorded whether they change or not.
_RUNNING_STATISTICS = ("_mean", "_variance")


class UntrainedState:
    def __init__(self, rank: Rank, model: Any) -> None:
        self._rank = rank
        weights = place_weights(model)
        self._buffers = buffer_names(model, {weight.name: weight.parameter for weight in weights})
        self._changed: set[str] = set()
        state = self._state(weights, lambda weight: local(weight.parameter))
        self._initial = {name: _fingerprint(tensor) for name, _, tensor in state}

    def record(self, weights: Iterable[Weight], value: Callable[[Weight], Any], step: int) -> None:
        """Every rank calls it at the end of each step, so that a change on one rank is recorded by all."""
        state = list(self._state(weights, value))
        own = {name for name, _, tensor in state if name not in self._changed and self._differs(name, tensor)}
        self._changed.update(*gather_objects(own))
        for name, region, tensor in state:
            if name in self._changed or name.startswith("running "):
                # As floats, counters that each rank keeps for itself can be given a tolerance.
                region.record(
                    self._rank, name, tensor if tensor.is_floating_point() else tensor.astype("float64"), step
                )

    def _differs(self, name: str, tensor: Any) -> bool:
        """A table that is rebuilt at another size, or cast to another dtype, is a cache and not state."""
        form, digest = _fingerprint(tensor)
        initial_form, initial_digest = self._initial.get(name, (None, None))
        if form != initial_form:
            self._initial[name] = form, digest
        return form == initial_form and digest != initial_digest

    def _state(
        self, weights: Iterable[Weight], value: Callable[[Weight], Any]
    ) -> Iterator[tuple[str, Region, Any]]:
        for weight in weights:
            if weight.parameter.stop_gradient and (tensor := value(weight))._is_initialized():
                kind = "running" if weight.name.rpartition(".")[2] in _RUNNING_STATISTICS else "frozen"
                yield f"{kind} {weight.name}", weight.region, tensor
        for name, (layer, attribute) in self._buffers.items():
            buffer = layer._buffers.get(attribute)
            # Paddle makes a buffer of any tensor that is assigned to a layer, such as a kept activation.
            is_activation = attribute in layer._non_persistable_buffer_names_set and not getattr(
                buffer, "is_leaf", False
            )
            if buffer is not None and not is_activation and buffer._is_initialized():
                region = mesh_region(buffer) if buffer.is_dist() else Region(tuple(buffer.shape))
                yield f"buffer {name}", region, local(buffer)


def _fingerprint(tensor: Any) -> tuple[object, int]:
    array = np.array(tensor.get_tensor())
    return (array.shape, array.dtype), zlib.crc32(array.tobytes())
