"""The upstream bugs that a user's job can meet, as docs/upstream-bugs.md lists them, and how each shows."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from harness.errors import HarnessError
from harness.layout import Layout


@dataclass(frozen=True)
class Bug:
    title: str
    #: A regular expression for the failure's text.
    symptom: str
    #: What its workaround does, if it has one.
    workaround: str | None = None
    #: For a bug that only changes numbers: the layouts that can meet it. Its symptom then fits other faults
    #: too, so it is named only if its workaround makes the check pass.
    silent_under: Callable[[Layout], bool] | None = None
    #: The workaround cannot see that the bug is fixed, and would then make right numbers wrong.
    overcorrects: bool = False
    #: A part of the name of a tensor that the job must have.
    tensor: str = ""

    def can_meet(self, layout: Layout) -> bool:
        return self.silent_under is None or self.silent_under(layout)


_FORWARD = r"first: +(\S*loss|kl) "
BUGS = {
    "B1": Bug(
        "one card does not clamp KTO's KL at 0",
        r"first: +(evaluated )?\S*(loss|kl) ",
        "clamps KTO's KL at 0 on one card",
        lambda layout: layout.world_size > 1,
    ),
    "B2": Bug(
        "the KTO and DPO trainers crash without fleet",
        r"no attribute '(_user_defined_strategy|_hcg)'.*(in _wrap_ref_model|kto_criterion)",
        "starts fleet under plain dp, and leaves the model unwrapped on one card",
    ),
    "B3": Bug(
        "KTO crashes under pure pipeline parallelism",
        r"The group should not be None.*in _nested_gather",
        "lets a group of one rank gather",
    ),
    "B5": Bug(
        "the sparse head transposes its weight by the wrong flag",
        r"In operator matmul, the \[1\] dimension.*in (kto|dpo)_logps",
    ),
    "B6": Bug(
        "the fused head crashes without a bias",
        r"FusedHeadAndCrossEntropy.*zeros_like",
        "gives the fused head a bias of zeros",
    ),
    "B7": Bug(
        "KTO's fused head crashes under sp",
        r"Too many indices \(1\).*in kto_logps",
        "gathers the tokens before KTO's fused head, where stock PaddleNLP crashes",
    ),
    "B8": Bug(
        "KTO's logged counts and rewards depend on the layout",
        r"first: +(evaluated eval_)?(count|rewards|logps)/",
        "leaves KTO's counts, rewards and log-probabilities out of its logs",
        lambda layout: layout.batch_shards * layout.pp > 1,
    ),
    "B9": Bug(
        "the MoE gate crashes, and leaks a gradient through its mask",
        r"in _priority.*x: int64, y: int32",
        "keeps cumsum's dtype, and stops the gradient through the MoE gate's mask",
    ),
    "B10": Bug(
        "expert gradients grow with the expert-parallel degree",
        r"first: +grad \S*expert",
        "divides the experts' gradients by the ep degree",
        lambda layout: layout.ep > 1,
        overcorrects=True,
    ),
    "B12": Bug(
        "KTO's fused head reads a config field that does not exist",
        "has no attribute 'fused_linear'",
        "adds fused_linear to the config",
    ),
    "B14": Bug(
        "the fused head mistakes which inputs take a gradient",
        "FusedHeadAndCrossEntropy's backward function should return None",
    ),
    "B20": Bug(
        "gradient merge clips the sum of the gradients, not their mean",
        r"first: +grad(_norm)? ",
        "averages the merged gradients before they are clipped",
        lambda layout: layout.pir,
        overcorrects=True,
        tensor="grad_norm",
    ),
    "B21": Bug(
        "the auto-parallel Llama's fused ffn pairs other columns under tp",
        _FORWARD,
        "has one card read the fused ffn's columns as the tp ranks do",
        lambda layout: layout.tp > 1,
        overcorrects=True,
        tensor="gate_up_fused_proj",
    ),
    "B23": Bug(
        "under dp, a mean of means stands for the token mean",
        r"first: +(\S*loss|kl|grad) ",
        "has one card read the ranks' micro-batches one by one",
        lambda layout: layout.batch_shards > 1,
        overcorrects=True,
    ),
    "B26": Bug(
        "a pipeline counts a tied weight twice in the clipping norm",
        r"first: +grad_norm ",
        "counts a tied weight once in the clipping norm",
        lambda layout: layout.pp > 1,
    ),
    "B28": Bug("Qwen2-MoE crashes under sp", r"unpack \(expected 3, got 2\).*moe_layer\.py"),
    "B29": Bug(
        "PaddleFormers' MoE layer needs DeepEP even for all-to-all",
        "No module named 'paddlefleet_ops'|DeepEP is not supported",
        "builds the MoE layer without DeepEP",
    ),
    "B30": Bug(
        "PaddleFormers never sums a router's gradient under sp",
        r"first: +grad \S*gate\.weight ",
        "marks the router's weight, so that its gradient is summed",
        lambda layout: layout.sp,
    ),
    "B31": Bug(
        "PaddleFormers crashes on clipping under tp in float32",
        "no attribute '_inner_opt'.*in _wrap_distributed_optimizer",
    ),
    "B32": Bug(
        "PaddleFormers' KTO crashes with the filtered head",
        "UnboundLocalError: .*'transpose_y'.*in kto_logps",
    ),
    "B33": Bug(
        "PaddleFormers' CriterionLayer cannot compute KTO", r"kto_loss_forward\(\) takes 3 positional"
    ),
    "B36": Bug(
        "distributed_dataloader crashes",
        r"'>=' not supported between .*'NoneType'.*dist_dataloader\.py",
        "passes DistDataLoader's arguments by keyword",
    ),
    "B37": Bug(
        "PaddleFormers' checkpoint hangs under dp with tp, pp or sharding",
        r"different order.*all_gather\S+ on [^\n]*flex_checkpoint/[^\n]*paddleformers/trainer/trainer\.py",
    ),
    "B38": Bug("PaddleFormers cannot evaluate LoRA without paddlefleet", "name 'GPTModel' is not defined"),
    "B39": Bug(
        "sp's hooks, registered by both a script and its Trainer, sum a gradient twice",
        r"first: +grad .*times the baseline",
        "registers sp's hooks once",
        lambda layout: layout.sp,
    ),
    "B40": Bug(
        "on one card and under plain dp, the Trainer never unscales float16's master gradients",
        r"first: +(grad|step_skipped)",
        "has the plain loss scaler unscale master gradients",
        lambda layout: layout.world_size > 1,
        tensor="loss_scale",
    ),
    "B45": Bug(
        "Paddle's fused row-parallel linear multiplies its bias's gradient by tp, under sp",
        r"first: +grad \S*\.bias ",
        "does not sum that bias's gradient over tp",
        lambda layout: layout.sp,
    ),
    "B51": Bug(
        "AutoTrainer.save_model writes no weights once the model is compiled",
        r"first: +saved \S+ of .* is in none of the files",
        "has AutoTrainer.save_model write the compiled program's weights",
        lambda layout: layout.pir,
    ),
    "B52": Bug(
        "evaluation counts the rows that pad its last batch",
        r"first: +evaluated ",
        "leaves the rows that fill no global batch out of evaluation",
        lambda layout: layout.batch_shards * layout.pp > 1,
    ),
    "B54": Bug(
        "one card reads only the first file of a unified checkpoint's optimiser state",
        r"under single failed.*Optimizer set error, \S+ should in state dict",
    ),
    "B55": Bug(
        "AutoTrainer cannot resume",
        r"The value of state_dict should be a paddle.Tensor.*in check_resumable_locally",
        "flattens the state that dist.load_state_dict is given",
    ),
    "B56": Bug(
        "a pipeline decays its final norm",
        r"first: +weight \S*norm\S* ",
        "keeps weight decay off a pipeline's final norm",
        lambda layout: layout.pp > 1,
    ),
    "B60": Bug(
        "segment parallelism exchanges the wrong tensors",
        r"first: +loss |LossNan",
        "swaps the two lists that sep's all-to-all is given",
        lambda layout: layout.sep > 1,
        overcorrects=True,
    ),
    "B61": Bug(
        "fleet counts split weights once for each sep rank in the clipping norm",
        r"first: +grad_norm ",
        "sums the clipping norm over tp and pp, and not over sep",
        lambda layout: layout.tp > 1 < layout.sep * layout.cp,
    ),
    "B62": Bug(
        "fused RMS norm, and KTO's and DPO's pipelines, read config fields that do not exist",
        "'LlamaConfig' object has no attribute '(use_fast_layer_norm|use_sparse_head_and_loss_fn)'",
        "adds the missing fields to the config",
    ),
    "B63": Bug(
        "the overlapped all-reduce of tp crashes under autocast at O1",
        r"GradNodePyLayer_InnerOverlapLinear.*matmul got paddle\.b?float16 and paddle\.float32",
    ),
    "B64": Bug(
        "Topology's ranks are NumPy integers, which random.seed refuses",
        r"The only supported seed types.*random\.seed\(random_seed\)",
        "makes the ranks' seeds plain integers",
    ),
    "B65": Bug(
        "the KTO and DPO scripts give a pipeline the pretraining loss",
        r"'tuple' object has no attribute 'unsqueeze'.*(kto|dpo)_trainer\.py",
        "gives the policy's and the reference's pipelines the Trainer's loss",
    ),
    "B66": Bug(
        "PaddleFormers' auto-parallel workflow reads an argument that does not exist",
        "'ModelArguments' object has no attribute 'num_hidden_layers'",
    ),
    "B67": Bug(
        "Llama's pipeline takes an integer padding mask for position ids",
        r"first: +(loss|grad) ",
        "gives a pipeline its padding mask as booleans",
        lambda layout: layout.pp > 1,
    ),
    "B68": Bug(
        "DPO's pipeline drops the flash mask and ignore_eos_token",
        r"first: +(loss|grad) ",
        "hands the flash mask and ignore_eos_token to DPO's pipeline",
        lambda layout: layout.pp > 1,
    ),
    "B69": Bug(
        "Llama's flash attention attends to padding",
        r"first: +(loss|grad) ",
        "has flash attention read the padding mask",
        lambda layout: layout.sp or layout.pp > 1,
    ),
    "B70": Bug(
        "Mixtral's and Jamba's experts crash on the indexes that paddle.where gives",
        r"Broadcast dimension mismatch.*routing_weights\[top_x, idx\]",
        "has paddle.where give its indexes as columns in the MoE block",
    ),
    "B71": Bug("DeepSeek crashes without YaRN's rope_scaling", r"is expected to be equal.*\[q_nope, q_pe\]"),
    "B72": Bug(
        "Gemma crashes under sp",
        r"no attribute 'shape'.*gemma/modeling\.py.*= inputs_embeds\.shape",
        "embeds Gemma's tokens before they are scattered",
    ),
    "B73": Bug(
        "Yuan's tp ranks hold other query and key columns than its mapping says",
        r"first: +(loss |loaded yuan\S+_proj)",
        "pairs each of Yuan's heads with its own query and key columns, on one card too",
        lambda layout: layout.tp > 1,
        tensor="lf_gate",
    ),
    "B74": Bug(
        "a tensor-parallel mapping does not fit its model",
        r"state_dict for (GPT|T5|QWen|Qwen2Moe|Deepseek).*Skip loading for \S*"
        r"(lm_head|embed_tokens|fused_proj|qkv_proj|eh_proj)\.",
        "mends the tensor-parallel mapping",
    ),
    "B75": Bug("Yuan's query and key are cut twice from a single file", r"Skip loading for yuan\S+[qk]_proj"),
    "B76": Bug(
        "quick LoRA crashes under tp",
        r"_get_reduce_op\(\) takes 1.*lora_quick_layers\.py",
        "calls _get_reduce_op with one argument",
    ),
    "B77": Bug(
        "GLM and ChatGLMv2 cannot cut safetensors over tp",
        r"must be list of Tensors.*in split_(mlp|qkv)_weights|AxisError.*in naive_merged_qkv_to_tensor",
    ),
    "B78": Bug(
        "ChatGLMv2's pipeline loads no weight from a checkpoint of one card",
        r"first: +loaded chatglm_v2\.",
        "gives ChatGLMv2's pipeline the prefix of the checkpoint's names",
        lambda layout: layout.pp > 1,
    ),
    "B79": Bug(
        "DeepSeek never sums its rotary key's gradient over tp",
        r"first: +grad .*disagree",
        "sums the gradient of DeepSeek's rotary key over tp",
        lambda layout: layout.tp > 1,
        tensor="kv_a_proj_with_mqa",
    ),
    "B80": Bug(
        "DeepSeek, Mixtral and Yuan crash under sp",
        r"unpack \(expected 3, got 2\).*(deepseek_v2|mixtral)/modeling\.py"
        r"|gather_output is False.*yuan/modeling\.py",
    ),
    "B81": Bug(
        "T5 takes its loss from one rank's share of the vocabulary",
        r"label value should less than.*t5/modeling\.py",
        "gathers T5's logits",
    ),
    "B82": Bug(
        "T5's position bias is split over tp and not marked so",
        r"first: .*relative_attention_bias\.weight has shape",
        "marks T5's position bias as split",
        lambda layout: layout.tp > 1,
    ),
    "B84": Bug(
        "GLM crashes on split logits",
        "no attribute 'parallel_loss_fun'",
        "gives GLM's loss the misspelt name too",
    ),
    "B85": Bug("OPT crashes on gradient accumulation", r"'NoneType' object is not callable.*model\.no_sync"),
    "B88": Bug(
        "key-value heads that tp does not divide get a part of their gradient",
        r"first: +grad .*disagree.*[kv]_proj",
        "sums the gradients of whole key-value heads over tp",
        lambda layout: layout.tp > 1,
    ),
    "B90": Bug(
        "ChatGLMv2's pipeline leaves out RoPE when it gets no position_ids",
        _FORWARD,
        "keeps RoPE in its place among the arguments of ChatGLMv2's stages",
        lambda layout: layout.pp > 1,
        tensor="chatglm_v2.",
    ),
    "B91": Bug(
        "the auto-parallel MoE layer crashes without a correction bias, and when compiled",
        r"AttributeError.*moe_layer_auto\.py.*(e_score_correction_bias|_is_initialized)",
    ),
    "B92": Bug(
        "Qwen's network class crashes under sp",
        r"Input\(Logits\) and Input\(Label\).*qwen/modeling_network\.py",
    ),
    "B101": Bug(
        "sharding stage 3 loses the weight decay of every weight that it slices",
        r"first: +weight ",
        "decays a slice as it would decay its weight",
        lambda layout: layout.stage == 3,
    ),
    "B102": Bug(
        "fuse_sequence_parallel_allreduce crashes",
        r"GradNodePyLayer_(ReduceScatter|AllGather)Op:Get backward function failed",
    ),
    "B103": Bug(
        "sharding's fused buffers crash on frozen weights", r"param must be trainable|assert param_num == len"
    ),
    "B104": Bug(
        "enable_sp_async_reduce_scatter crashes on frozen weights",
        "SPInnerOverlapLinear's backward function should return None",
    ),
    "B106": Bug(
        "evaluation keeps one rank's share of a stream that has a length",
        r"first: +evaluated ",
        "has evaluation count the stream's rows, and not one rank's",
        lambda layout: layout.batch_shards > 1,
    ),
    "B111": Bug(
        "AutoTrainer cannot resume the plain Trainer's checkpoint",
        r"KeyError: LocalTensorIndex.*ckpt_converter\.py",
    ),
    "B112": Bug(
        "compiled sharding stage 2 crashes with master gradients",
        r"no attribute 'main_grad'.*in _finish_update",
    ),
}


def as_workarounds(ids: str | Iterable[str]) -> tuple[str, ...]:
    """Check the ids that a test asks for. Text may hold several, as ``"B1, B36"`` does."""
    words = re.findall(r"[^\s,]+", ids) if isinstance(ids, str) else list(ids)
    known = [name for name, bug in BUGS.items() if bug.workaround]
    if unknown := [word for word in words if str(word).upper() not in known]:
        raise HarnessError(f"there is no workaround {unknown[0]!r}: choose from {', '.join(known)}")
    return tuple(name for name in known if name in map(str.upper, words))


def with_symptom(failure: str) -> list[str]:
    return [name for name, bug in BUGS.items() if re.search(bug.symptom, failure, re.DOTALL)]
