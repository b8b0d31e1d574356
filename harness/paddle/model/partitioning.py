"""Where the region of a weight that a rank holds sits in the single card's weight."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from harness.errors import HarnessError
from harness.paddle.model.naming import parameter_names, tied_across_stages, unwrapped
from harness.paddle.model.topology import hybrid_group, mesh_position
from harness.recording.regions import Region
from harness.recording.regions import Split as Split

_FUSED_NAME = re.compile(r"qkv|kv_proj|query_key_value|c_attn|w_pack|gate_up|in_proj|fused", re.IGNORECASE)
_FUSING_RULE = re.compile(r"->\s*(\S+?)\s*,\s*fused_(qkv_old|qkv|ffn)")
_REMEMBERED = "_multigpu_weights"


@dataclass(frozen=True)
class Weight:
    name: str
    parameter: Any
    region: Region


@dataclass(frozen=True)
class _Hints:
    """What is known of how fleet's tensor parallelism cuts a weight, beside the weight's own marks."""

    stated: Split | None
    #: The model's own rule for cutting it out of a checkpoint.
    action: Any
    fused: bool
    #: Another pipeline stage holds it too.
    tied: bool


def local(tensor: Any) -> Any:
    return tensor._local_value() if tensor.is_dist() else tensor


def whole_value(tensor: Any) -> Any:
    """An auto-parallel tensor gathered and summed, or a plain tensor as it is."""
    if not tensor.is_dist():
        return tensor.detach()
    with paddle.no_grad():
        return dist.reshard(
            tensor, tensor.process_mesh, [dist.Replicate()] * tensor.process_mesh.ndim
        )._local_value()


@dataclass(frozen=True)
class _Placed:
    paths: set[str]
    splits: Mapping[str, Split]
    weights: list[Weight]


def place_weights(model: Any, splits: Mapping[str, Split] | None = None) -> list[Weight]:
    """The weights that this rank holds.

    The answer stays with the model until it gains a weight, such as an adapter's. So `splits` is given once.
    """
    model = unwrapped(model)
    # `named_parameters` raises on eager weights while a program is being built.
    layers = model.named_sublayers(include_self=True)
    paths = {f"{path}.{name}" for path, layer in layers for name in layer._parameters}
    known: _Placed | None = vars(model).get(_REMEMBERED)
    if splits is None and known and paths <= known.paths:
        return known.weights
    splits = known.splits if splits is None and known else splits or {}
    vars(model)[_REMEMBERED] = placed = _Placed(paths, splits, _place(model, splits))
    return placed.weights


def _place(model: Any, splits: Mapping[str, Split]) -> list[Weight]:
    parameters = parameter_names(model)
    actions = _checkpoint_splitters(model)
    tied = {id(weight) for weight, _ in tied_across_stages(model)}
    fusions = _fusions(model)
    too_wide, weights = _wider_than_their_readers(parameters), []
    for name, parameter in parameters.items():
        if not parameter.is_dist():
            known = [*splits.items(), *(fusions.items() if _is_split(parameter) else ())]
            stated = next((split for pattern, split in known if fnmatchcase(name, pattern)), None)
            fused = bool(_FUSED_NAME.search(name)) or name.rpartition(".")[0] in too_wide
            hints = _Hints(stated, _action_for(name, actions), fused, id(parameter) in tied)
            weights.append(Weight(name, parameter, _fleet_region(name, parameter, hints)))
        elif dist.get_rank() in parameter.process_mesh.process_ids:
            weights.append(Weight(name, parameter, mesh_region(parameter)))
    return weights


def mesh_region(tensor: Any, mesh: Any = None) -> Region:
    """The region of an auto-parallel tensor. Paddle rounds a share up, so the last may be short."""
    mesh = mesh or tensor.process_mesh
    spans = [range(size) for size in tensor.shape]
    for placement, degree, at in zip(tensor.placements, mesh.shape, mesh_position(mesh), strict=False):
        if placement.is_shard():
            span = spans[placement.get_dim()]
            share = math.ceil(len(span) / degree)
            spans[placement.get_dim()] = span[at * share : (at + 1) * share]
    whole = [len(span) for span in spans] == list(tensor.shape)
    return Region(tuple(tensor.shape), None if whole else tuple(slice(s.start, s.stop) for s in spans))


def _wider_than_their_readers(parameters: Mapping[str, Any]) -> set[str]:
    """The column-parallel layers that give more columns than the row-parallel layer after them takes."""
    found: set[str] = set()
    waiting: dict[str, int] = {}
    for name, parameter in parameters.items():
        layer, axis = name.rpartition(".")[0], getattr(parameter, "split_axis", None)
        if parameter.ndim == 2 and axis == 1:
            waiting[layer] = parameter.shape[1]
        elif parameter.ndim == 2 and axis == 0:
            found |= {column for column, width in waiting.items() if width > parameter.shape[0]}
            waiting.clear()
    return found


def _fleet_region(name: str, parameter: Any, hints: _Hints) -> Region:
    hcg = hybrid_group()
    degree = hcg.get_model_parallel_world_size() if hcg else 1
    local_shape = tuple(parameter.shape)
    if hcg is None or degree == 1 or not (hints.stated or _is_split(parameter)):
        return Region(local_shape)
    axis = _axis(name, parameter, hints, degree) % len(local_shape)
    shape = _whole_shape(local_shape, axis, degree)
    if hints.stated is None and hints.action is None and hints.fused and axis == len(shape) - 1:
        pattern = f"{name.rpartition('.')[0]}.*" if "." in name else name
        raise HarnessError(
            f"{name} looks fused, and a rank's columns may be one run of the whole weight or a share of each "
            f"fused part; pass splits={{{pattern!r}: Split(axis=-1)}} to seed_weights for the first, "
            "or Split(axis=-1, parts=N) for the second"
        )
    if hints.stated is None and hints.action:
        positions = _traced_positions(name, hints.action, shape, axis, local_shape)
    else:
        positions = (hints.stated or Split(axis)).positions(
            shape[axis], degree, hcg.get_model_parallel_rank()
        )
    run = (np.diff(positions) == 1).all()
    along = slice(int(positions[0]), int(positions[-1]) + 1) if run else positions
    return Region(shape, (slice(None),) * axis + (along,))


def _is_split(parameter: Any) -> bool:
    """Experts and routers may carry `is_distributed` too, but each is whole on its rank."""
    moe = getattr(parameter, "no_sync", False) or getattr(parameter, "is_gate", False)
    return bool(parameter.is_distributed and (hasattr(parameter, "split_axis") or not moe))


def _axis(name: str, parameter: Any, hints: _Hints, degree: int) -> int:
    if hints.stated:
        return hints.stated.axis
    local_shape = tuple(parameter.shape)
    own: int | None = getattr(parameter, "split_axis", 0 if len(local_shape) == 1 else None)
    # A head that borrows the embedding's weight may still give the axis that its own would have.
    if hints.action and (own is None or hints.tied):
        for axis in range(len(local_shape)):
            with suppress(ValueError, AssertionError):
                if _cut(hints.action, _whole_shape(local_shape, axis, degree), axis).shape == local_shape:
                    return axis
    if own is None:
        raise HarnessError(
            f"{name} is split over tp, but nothing says along which axis; "
            f"pass splits={{{name!r}: Split(axis=...)}} to seed_weights"
        )
    return own


def _whole_shape(local_shape: tuple[int, ...], axis: int, degree: int) -> tuple[int, ...]:
    return tuple(size * degree if i == axis else size for i, size in enumerate(local_shape))


def _checkpoint_splitters(model: Any) -> dict[str, Any]:
    """PaddleNLP's own rules for cutting a checkpoint over tp, longest name first."""
    for layer in model.sublayers(include_self=True):
        if getattr(getattr(layer, "config", None), "tensor_parallel_degree", 1) > 1:
            try:
                actions = layer._get_tensor_parallel_mappings(layer.config, is_split=True)
            except (AttributeError, NotImplementedError):
                continue
            return {key: actions[key] for key in sorted(actions, key=len, reverse=True)}
    return {}


def _fusions(model: Any) -> dict[str, Split]:
    """How the weights are cut that PaddleFormers' rules for converting a checkpoint fuse, by pattern."""
    for layer in model.sublayers(include_self=True):
        if (
            hasattr(type(layer), "_gen_aoa_config")
            and getattr(layer.config, "tensor_model_parallel_size", 1) > 1
        ):
            rules = map(_FUSING_RULE.search, layer._gen_aoa_config(layer.config)["aoa_statements"])
            heads, groups = layer.config.num_attention_heads, layer.config.num_key_value_heads
            # Plain `qkv` is laid out group by group, so a rank has one run of it.
            parts: dict[str, Any] = {"qkv": 1, "qkv_old": (heads, groups, groups), "ffn": 2}
            return {
                "*" + re.sub(r"\$[A-Z_]+", "*", rule[1]): Split(-1, parts[rule[2]])
                for rule in filter(None, rules)
            }
    return {}


def _action_for(name: str, actions: Mapping[str, Any]) -> Any:
    """LoRA's second factor has the columns of the weight that it is added to."""
    path = re.sub(r"\.lora_B$", ".weight", f".{name}")
    return next((actions[key] for key in actions if path.endswith(f".{key}")), None)


def _traced_positions(
    name: str, action: Any, shape: tuple[int, ...], axis: int, local_shape: tuple[int, ...]
) -> Any:
    cut = _cut(action, shape, axis)
    if cut.shape != local_shape:
        raise HarnessError(
            f"{name} is {list(local_shape)} on this rank, but the model's tensor-parallel mapping gives "
            f"{list(cut.shape)}; mend the mapping, "
            f"or pass splits={{{name!r}: Split(axis=...)}} to seed_weights"
        )
    return cut[tuple(slice(None) if i == axis else 0 for i in range(len(shape)))]


def _cut(action: Any, shape: tuple[int, ...], axis: int) -> Any:
    """Cut a weight whose elements are their own positions along `axis`, and see which come out."""
    numbered = np.arange(shape[axis], dtype=np.int32).reshape(
        [-1 if i == axis else 1 for i in range(len(shape))]
    )
    whole = np.broadcast_to(numbered, shape)
    try:
        return np.asarray(action(whole))
    except (ValueError, TypeError, AttributeError):
        # Some models' rules take only tensors, which cost the memory of the whole weight.
        with paddle.base.dygraph.guard():
            return np.asarray(action(paddle.to_tensor(np.ascontiguousarray(whole), place="cpu")))
