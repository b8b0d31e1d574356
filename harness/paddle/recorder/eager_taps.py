"""Taps on an eager optimiser: the gradient that it applies, and the norm that clipping saw."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import hybrid_parallel_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_utils

from harness.errors import HarnessError
from harness.paddle.model.partitioning import mesh_region
from harness.paddle.model.topology import mesh_position
from harness.paddle.recorder.flat import FlatTensors, Segment
from harness.patching import around, replaced
from harness.recording.regions import Region

#: Takes a parameter's name, its local gradient and, if it is not the parameter's, that gradient's region or
#: its span of the flattened parameter. Returns the gradient to apply in its place, or None.
GradientTap = Callable[[str, Any, Region | slice | None], Any]
NormTap = Callable[[Any], None]

_CLIPS = (
    paddle.nn.ClipGradByGlobalNorm,
    hybrid_parallel_optimizer.HybridParallelClipGrad,
    group_sharded_utils.GroupShardedClipGrad,
)
#: Fleet's clip adds this to the norm that it divides by, and one card's does not. That is no fault, but on a
#: small norm it is more than rounding, so the factor is divided out before a gradient is recorded.
_FLEET_GUARD = 1e-6


def install(
    optimizers: Sequence[Any], flat: FlatTensors, take_gradient: GradientTap, take_norm: NormTap
) -> None:
    shrunk_by = 1.0

    def take_unshrunk(name: str, gradient: Any, region: Region | slice | None) -> Any:
        return take_gradient(name, gradient * shrunk_by if shrunk_by != 1 else gradient, region)

    def tapped(parameter: Any, gradient: Any) -> tuple[Any, Any]:
        if gradient is None or parameter.stop_gradient:
            return parameter, gradient
        if gradient.is_selected_rows():
            raise HarnessError(f"{parameter.name} has a sparse gradient; build its layer with sparse=False")
        if (segments := flat.inside(parameter)) is not None:
            return parameter, _tap_flat(segments, gradient, take_unshrunk)
        tap = _tap_on_mesh if gradient.is_dist() else _tap
        return parameter, tap(parameter.name, gradient, take_unshrunk)

    # `p.grad` may be unreduced, unscaled or unclipped. These calls get what is really applied.
    def update_one(apply: Any, block: Any, pair: Any) -> Any:
        return apply(block, _in_group(pair, lambda pair: tapped(*pair)))

    def update_many(apply: Any, block: Any, pairs: Any, **group: Any) -> Any:
        return apply(block, _in_group(pairs, lambda pairs: [tapped(*pair) for pair in pairs]), **group)

    for optimizer in map(innermost, optimizers):
        if not hasattr(optimizer, "_append_optimize_op"):
            raise HarnessError(
                f"watch takes a model and then its optimisers, not a {type(optimizer).__name__}"
            )
        _around_own(optimizer, "_append_optimize_op", update_one)
        if getattr(optimizer, "_use_multi_tensor", False):
            _around_own(optimizer, "_append_optimize_multi_tensor_op", update_many)

    # Each clip keeps its norm in a local variable, the result of its last square root.
    # PaddleFormers adds an earlier one, for its log.
    def clip_and_record(clip: Any, self: Any, pairs: Any) -> Any:
        nonlocal shrunk_by
        sqrt, roots = paddle.sqrt, []

        def kept(square: Any) -> Any:
            roots.append(sqrt(square))
            return roots[-1]

        with replaced(paddle, "sqrt", kept):
            clipped = clip(self, pairs)
        if roots:
            take_norm(roots[-1])
            if isinstance(self, hybrid_parallel_optimizer.HybridParallelClipGrad):
                shrunk_by = 1 + _FLEET_GUARD / max(float(roots[-1]), self.clip_norm)
        return clipped

    for clip in _CLIPS:
        around(clip, "_dygraph_clip")(clip_and_record)


def clips_by_global_norm(optimizer: Any) -> bool:
    optimizer = innermost(optimizer)
    parameters = paddle.utils.flatten(getattr(optimizer, "_parameter_list", None) or [])
    clipped = all(getattr(parameter, "need_clip", True) for parameter in parameters)
    return clipped and type(getattr(optimizer, "_grad_clip", None)) in _CLIPS


def master_weight(optimizers: Sequence[Any], parameter_name: str) -> Any:
    """The float32 copy of a 16-bit weight that one of this rank's optimisers keeps, or None."""
    kept = (getattr(innermost(optimizer), "_master_weights", {}) for optimizer in optimizers)
    return next((masters[parameter_name] for masters in kept if parameter_name in masters), None)


def gathers_late(optimizer: Any) -> bool:
    """Whether sharding gathers the updated weights during the next forward pass, and not in the step."""
    switches = ("_broadcast_overlap", "_all_gather_overlap_forward")
    return any(vars(each).get(switch) for each in _wrappers(optimizer) for switch in switches)


def _around_own(optimizer: Any, method: str, hook: Callable[..., Any]) -> None:
    """Hook one optimiser's eager calls. The hook is on the class, since ``to_static`` copies optimisers."""

    @around(type(optimizer), method)
    def if_own(apply: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self is not optimizer or not paddle.in_dynamic_mode():
            return apply(self, *arguments, **keywords)
        return hook(functools.partial(apply, self), *arguments, **keywords)


def _in_group(given: Any, change: Callable[[Any], Any]) -> Any:
    """With parameter groups, an update's operands come in a dict beside the group's settings."""
    return {**given, "params": change(given["params"])} if isinstance(given, dict) else change(given)


def innermost(optimizer: Any) -> Any:
    return _wrappers(optimizer)[-1]


def _wrappers(optimizer: Any) -> list[Any]:
    """An optimiser and those inside it, the outermost first."""
    fields = getattr(optimizer, "__dict__", {})
    inner = fields.get("_inner_opt") or fields.get("_optim")
    return [optimizer] + ([] if inner is None or inner is optimizer else _wrappers(inner))


def _tap(name: str, gradient: Any, take_gradient: GradientTap) -> Any:
    followed = take_gradient(name, gradient, None)
    return gradient if followed is None else followed


def _tap_flat(segments: Sequence[Segment], gradient: Any, take_gradient: GradientTap) -> Any:
    parts, done = [], 0
    for segment in segments:
        followed = take_gradient(segment.parameter.name, segment.of(gradient), segment.span)
        if followed is not None:
            parts += [gradient[done : segment.offset], followed.flatten()]
            done = segment.end
    return paddle.concat([part for part in (*parts, gradient[done:]) if len(part)])


def _tap_on_mesh(name: str, gradient: Any, take_gradient: GradientTap) -> Any:
    mesh, placements = gradient.process_mesh, gradient.placements
    if dist.get_rank() not in mesh.process_ids:
        return gradient
    summed = dist.reshard(gradient, mesh, [dist.Replicate() if p.is_partial() else p for p in placements])
    followed = take_gradient(name, summed._local_value(), mesh_region(summed))
    if followed is None:
        return gradient
    # The update op sums a partial gradient itself. Hand it one still, so that this stays under test.
    for at, placement in zip(mesh_position(mesh), placements, strict=False):
        if at and placement.is_partial() and placement.reduce_type() == dist.ReduceType.kRedSum:
            followed = paddle.zeros_like(followed)
    return dtensor_from_local(followed, mesh, placements)
