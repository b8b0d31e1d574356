"""The name that each parameter and layer has on a single card."""

from typing import Any

import paddle.distributed as dist
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc


def unwrapped(model: Any) -> Any:
    """The model inside DataParallel, fleet's wrappers and LoRA's."""
    if type(model).__name__ == "LoRAModel":
        return model.model
    for attribute in ("_layers", "_layer"):
        if type(model).__module__.startswith("paddle.distributed.") and attribute in model._sub_layers:
            return unwrapped(getattr(model, attribute))
    return model


def parameter_names(model: Any) -> dict[str, Any]:
    """Parameters by name, in the model's order. A tied one appears once, under its first name."""
    # PaddleNLP's pipeline models give single-card names from `state_dict`. Paddle's own do not.
    plain_pipeline = isinstance(model, PipelineLayer) and not hasattr(model, "get_sequential_name_prefixes")
    named: dict[int, tuple[str, Any]] = {}
    for name, value in model.state_dict().items():
        if isinstance(value, EagerParamBase):
            named.setdefault(id(value), (_sequential_name(model, name) if plain_pipeline else name, value))
    for pipeline in model.sublayers(include_self=True):
        if isinstance(pipeline, PipelineLayer):
            _agree_on_tied_names(pipeline, named)
    return dict(named.values())


def layer_names(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """The layers that hold parameters, named after them."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    found: dict[str, Any] = {}
    for layer in model.sublayers():
        own = {suffix: names.get(id(parameter), "") for suffix, parameter in layer.named_parameters()}
        prefixes = (name.removesuffix(suffix) for suffix, name in own.items() if name.endswith(f".{suffix}"))
        # A pipeline's embedding stage has the prefix of the whole model, and is only a part of it.
        if (prefix := next(prefixes, "")) and {n for n in parameters if n.startswith(prefix)} <= {
            *own.values()
        }:
            found.setdefault(prefix[:-1], layer)
    return found


def buffer_names(model: Any, parameters: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """The layer and attribute of each buffer, by name. A job may assign a new tensor to the attribute."""
    names = {id(buffer): name for name, buffer in model.named_buffers()}
    if isinstance(model, PipelineLayer):
        layers = layer_names(model, parameters).items()
        names = {id(buffer): name for at, layer in layers for name, buffer in layer.named_buffers(at)}
        plain = not hasattr(model, "get_sequential_name_prefixes")
        saved = model.state_dict().items()
        names |= {id(value): _sequential_name(model, name) if plain else name for name, value in saved}
    return {
        names[id(buffer)]: (layer, attribute)
        for layer in model.sublayers(include_self=True)
        for attribute, buffer in layer._buffers.items()
        if id(buffer) in names
    }


def _sequential_name(model: Any, name: str) -> str:
    """The name that ``nn.Sequential`` of the same layers would give."""
    head, *rest = name.split(".")
    if head == "shared_layers":
        keys = [desc.layer_name if isinstance(desc, SharedLayerDesc) else None for desc in model._layers_desc]
        return ".".join([str(keys.index(rest[0])), *rest[1:]])
    if model._num_virtual_pipeline_stages > 1 and rest[0].isdigit():
        return ".".join([str(int(head) + int(rest[0])), *rest[1:]])
    return name


def _agree_on_tied_names(pipeline: Any, named: dict[int, tuple[str, Any]]) -> None:
    """A later stage holds a tied weight under a name of its own, and learns the first stage's."""
    for shared in getattr(pipeline, "shared_comm", {}).values():
        for attribute in shared["weight_attr"]:
            parameter = getattr(shared["layer"], attribute)
            names: list[str] = []
            dist.all_gather_object(names, named[id(parameter)][0], shared["group"])
            named[id(parameter)] = (names[0], parameter)
