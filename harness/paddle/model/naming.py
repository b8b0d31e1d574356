"""The name that each parameter and layer has on a single card."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc, VocabParallelEmbedding

_EMBEDDINGS = (paddle.nn.Embedding, VocabParallelEmbedding)


@dataclass(frozen=True)
class _Alias:
    """One of the names of a weight."""

    name: str
    of_embedding: bool

    def precedence(self) -> tuple[bool, int, int, str]:
        """The embedding's name wins, then a sequence's first. The order of registration has no part in it."""
        top = self.name.partition(".")[0]
        return not self.of_embedding, int(top) if top.isdigit() else 0, self.name.count("."), self.name


def unwrapped(model: Any) -> Any:
    """The model inside DataParallel, fleet's wrappers and the adapters' that keep its names."""
    if type(model).__name__ in ("LoRAModel", "VeRAModel", "LoKrModel"):
        return model.model
    for attribute in ("_layers", "_layer"):
        if type(model).__module__.startswith("paddle.distributed.") and attribute in model._sub_layers:
            return unwrapped(getattr(model, attribute))
    return model


def parameter_names(model: Any) -> dict[str, Any]:
    """Parameters by name, in the model's order. A tied one appears once, under one name on every rank."""
    layers = dict(model.named_sublayers(remove_duplicate=False))
    embedded = {id(layer.weight) for layer in layers.values() if isinstance(layer, _EMBEDDINGS)}
    parameters: dict[int, Any] = {}
    aliases: dict[int, list[_Alias]] = defaultdict(list)
    for name, value in _saved(model).items():
        if isinstance(value, EagerParamBase):
            # A pipeline's names are not the paths of its layers, and a stage has one name for a tied weight.
            owner = None if isinstance(model, PipelineLayer) else layers.get(name.rpartition(".")[0])
            embedding = id(value) in embedded if owner is None else isinstance(owner, _EMBEDDINGS)
            parameters[id(value)] = value
            aliases[id(value)].append(_Alias(name, embedding))
    for weight, group in tied_across_stages(model):
        stages: list[list[_Alias]] = []
        dist.all_gather_object(stages, aliases[id(weight)], group)
        aliases[id(weight)] = [alias for stage in stages for alias in stage]
    return {min(aliases[key], key=_Alias.precedence).name: value for key, value in parameters.items()}


def tied_across_stages(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each weight that this stage shares with others, and the group of the ranks that hold it."""
    for layer in model.sublayers(include_self=True):
        for shared in vars(layer).get("shared_comm", {}).values():
            for attribute in shared["weight_attr"]:
                yield getattr(shared["layer"], attribute), shared["group"]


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
        names |= {id(value): name for name, value in _saved(model).items()}
    return {
        names[id(buffer)]: (layer, attribute)
        for layer in model.sublayers(include_self=True)
        for attribute, buffer in layer._buffers.items()
        if id(buffer) in names
    }


def _saved(model: Any) -> dict[str, Any]:
    """The model's ``state_dict``, under single-card names."""
    saved: dict[str, Any] = model.state_dict()
    if not isinstance(model, PipelineLayer):
        return saved
    # PaddleNLP's pipeline models rename their layers themselves. Paddle's own do not.
    if not hasattr(model, "get_sequential_name_prefixes"):
        return {_sequential_name(model, name): value for name, value in saved.items()}
    prefixed = _names_that_lost_their_prefix(model)
    return {prefixed.get(name, name): value for name, value in saved.items()}


def _names_that_lost_their_prefix(pipeline: Any) -> dict[str, str]:
    """``XPipe`` may name its layers as the base model does, without the prefix that they have in ``X``."""
    one_card = _one_card_class(type(pipeline))
    prefix = getattr(one_card, "base_model_prefix", "")
    tops = {name.partition(".")[0] for name in pipeline.get_sequential_name_prefixes().values()}
    if not prefix or prefix in tops:
        return {}
    config = copy.deepcopy(pipeline.config)
    config.update({"tensor_parallel_degree": 1, "sequence_parallel": False})
    # A lazy model allocates nothing and draws no random numbers.
    with paddle.LazyGuard(), paddle.utils.unique_name.guard():
        names = one_card(config).state_dict()
    return {name.removeprefix(f"{prefix}."): name for name in names}


def _one_card_class(pipeline_class: type) -> Any:
    """The class ``X`` that the package of ``XPipe`` defines for the same config, or None."""
    package = pipeline_class.__module__.rpartition(".")[0]
    pending = [paddle.nn.Layer]
    while pending:
        pending += (found := pending.pop()).__subclasses__()
        if (
            f"{found.__name__}Pipe" == pipeline_class.__name__
            and found.__module__.rpartition(".")[0] == package
            and getattr(found, "config_class", None) is getattr(pipeline_class, "config_class", None)
        ):
            return found
    return None


def _sequential_name(model: Any, name: str) -> str:
    """The name that ``nn.Sequential`` of the same layers would give."""
    head, *rest = name.split(".")
    if head == "shared_layers":
        keys = [desc.layer_name if isinstance(desc, SharedLayerDesc) else None for desc in model._layers_desc]
        return ".".join([str(keys.index(rest[0])), *rest[1:]])
    if model._num_virtual_pipeline_stages > 1 and rest[0].isdigit():
        return ".".join([str(int(head) + int(rest[0])), *rest[1:]])
    return name
