"""Workarounds for the KTO and DPO trainers, and their heads."""

from typing import Any

import paddle
import paddle.distributed as dist

from harness.paddle.model.topology import init_fleet
from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around

_KTO = "paddlenlp.transformers.kto_criterion"


@workaround("B1", _KTO, "paddleformers.transformers.kto_criterion")
def _clamp_kl(fix: Application, module: Any) -> None:
    @around(module.KTOCriterion, "kto_loss")
    def kto_loss(original: Any, criterion: Any, *logps: Any) -> Any:
        *others, reference_kl = logps
        policy_kl = others[2]
        if fix.rank.world_size == 1 and (policy_kl - reference_kl).mean() < 0:
            fix.note()
            reference_kl = policy_kl.detach()
        return original(criterion, *others, reference_kl)


@workaround("B2", "paddle")
def _start_fleet(fix: Application, _: Any) -> None:
    """The Trainer starts fleet only for hybrid layouts, and on one card fleet wraps only pipelines."""
    if fix.rank.world_size == 1:

        @around(dist.fleet, "distributed_model")
        def unwrapped(_: Any, model: Any) -> Any:
            fix.note()
            return model

    elif fix.rank.world_size == fix.rank.layout.dp:
        fix.note()
        init_fleet(fix.rank)


@workaround("B3", "paddle")
def _gather_in_a_group_of_one(fix: Application, _: Any) -> None:
    @around(dist, "all_gather")
    def all_gather(
        original: Any, gathered: Any, tensor: Any, group: Any = None, *rest: Any, **more: Any
    ) -> Any:
        if group is None or len(group.ranks) > 1:
            return original(gathered, tensor, group, *rest, **more)
        fix.note()
        return gathered.append(tensor)


@workaround("B6", "paddlenlp.transformers.tensor_parallel_utils")
def _add_a_zero_bias(fix: Application, module: Any) -> None:
    @around(module.FusedHeadAndCrossEntropy, "apply")
    def apply(
        original: Any, hidden: Any, weight: Any, bias: Any, labels: Any, mask: Any, tied: bool, *rest: Any
    ) -> Any:
        if bias is None:
            fix.note()
            # It must take a gradient, which no optimiser sees.
            bias = paddle.zeros([weight.shape[0 if tied else 1]], weight.dtype)
            bias.stop_gradient = weight.stop_gradient
        return original(hidden, weight, bias, labels, mask, tied, *rest)


@workaround("B7", _KTO)
def _gather_before_the_fused_head(fix: Application, module: Any) -> None:
    from paddlenlp.transformers import GatherOp

    @around(module, "fused_head_and_loss_fn")
    def fused(
        original: Any, hidden: Any, weight: Any, bias: Any, labels: Any, *rest: Any, **more: Any
    ) -> Any:
        if fix.rank.layout.sp and hidden.shape[:-1] != labels.shape:
            fix.note()
            hidden = GatherOp.apply(hidden).reshape([*labels.shape, -1])
        return original(hidden, weight, bias, labels, *rest, **more)


@workaround("B12", _KTO)
def _add_fused_linear(fix: Application, module: Any) -> None:
    @around(module.KTOCriterion, "kto_logps")
    def kto_logps(original: Any, criterion: Any, *arguments: Any) -> Any:
        config = criterion.config
        if getattr(config, "use_fused_head_and_loss_fn", False) and not hasattr(config, "fused_linear"):
            fix.note()
            config.fused_linear = True  # The fused head ignores the value.
        return original(criterion, *arguments)
