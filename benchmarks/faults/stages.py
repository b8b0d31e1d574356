"""Faults in the stages around training. Each must be named with its stage or its cause."""

from benchmarks.faults import sites
from benchmarks.faults.planting import Edit
from benchmarks.faults.trial import Fault

_CHECKPOINTS = "checkpoints/test_checkpoints.py::test_"
_DATA = "data_and_dropout/test_data_and_dropout.py::test_"
_CONVERSION = "paddlenlp.transformers.conversion_utils"

FAULTS = (
    Fault(
        "a fused qkv is cut in thirds on load",
        f"{_CHECKPOINTS}load_and_save[fused-tp2]",
        "loaded *.qkv_proj.weight",
        Edit(
            f"{sites.LLAMA}:LlamaPretrainedModel._get_tensor_parallel_mappings.__func__",
            'qkv_proj.weight"] = partial(fn, is_column=True',
            "{}, is_naive_3fuse=True",
        ),
        "loading:",
    ),
    Fault(
        "every tp rank loads the first slice",
        f"{_CHECKPOINTS}load_and_save[fused-tp2]",
        "loaded *",
        Edit(
            f"{_CONVERSION}:normal_fuse_split_tp",
            "start = rank * block_size stop = (rank + 1) * block_size",
            "start, stop = 0, block_size",
        ),
        "loading:",
    ),
    Fault(
        "resuming loses a shard of the optimiser's state",
        f"{_CHECKPOINTS}resume[plain-sharding2-sharding2]",
        "restored moment1 of *",
        Edit(
            f"{sites.TRAINER}._load_optimizer_and_scheduler",
            "self.optimizer.set_state_dict(opt_state_dict)",
            "self.args.sharding_parallel_rank > 0 or {}",
        ),
        "resuming:",
    ),
    Fault(
        "LoRA's shards start identical",
        f"{_DATA}dropout_with_recompute[adapters-dp2-tp2]",
        "initialised *.lora_A",
        Edit("paddlenlp.peft.lora.utils:rng_ctx", "(is_mp and in_dynamic_mode)", "False"),
        "initialising:",
    ),
    Fault(
        "the sampler gives tp ranks different rows",
        f"{_DATA}data_and_evaluation[rows-dp2-tp2-13]",
        "input sampler",
        Edit(
            f"{sites.TRAINER}._get_train_sampler",
            "num_replicas=self.args.dataset_world_size, rank=self.args.dataset_rank",
            "num_replicas=self.args.world_size, rank=self.args.process_index",
        ),
        "data:",
    ),
    Fault(
        "every dp rank reads the same rows",
        f"{_DATA}data_and_evaluation[rows-dp2-tp2-13]",
        "input sampler",
        Edit(f"{sites.TRAINER}._get_train_sampler", "rank=self.args.dataset_rank", "rank=0"),
        "data:",
    ),
    Fault(
        "dp with recompute never synchronises",
        f"{_DATA}dropout_with_recompute[adapters-dp2]",
        "grad *",
        Edit(
            f"{sites.TRAINER}._inner_training_loop",
            "if (args.recompute or args.use_expert_parallel) and",
            "if args.use_expert_parallel and",
        ),
        "an all-reduce over dp is missing",
    ),
)

_RECOMPUTE = "paddle.distributed.fleet.recompute"
_SHARD = "paddlenlp.trainer.trainer_utils:IterableDatasetShard.__iter__"

#: Written after the checks were done.
LATER = (
    Fault(
        "a pipeline stage does not load its last norm",
        f"{_CHECKPOINTS}load_and_save[plain-tp2-pp2]",
        "loaded llama.norm.weight",
        Edit(
            "paddlenlp.transformers.model_utils:PipelinePretrainedModel.set_state_dict",
            "if k not in self._single_to_pp_mapping:",
            'if k not in self._single_to_pp_mapping or k == "llama.norm.weight":',
        ),
        "loading:",
    ),
    Fault(
        "split weights are initialised narrower by the tp degree",
        f"{_DATA}data_and_evaluation[stream-tp2-13]",
        "initialised *",
        Edit(
            f"{sites.LLAMA}:LlamaPretrainedModel._init_weights",
            "layer.o_proj.weight.scale_(factor)",
            "layer.o_proj.weight.scale_(factor / max(self.config.tensor_parallel_degree, 1) ** 0.5)",
        ),
        "initialising:",
    ),
    Fault(
        "fleet does not broadcast over dp",
        f"{_DATA}dropout_with_recompute[adapters-dp2-tp2]",
        "initialised *",
        Edit(
            "paddle.distributed.fleet.meta_parallel.tensor_parallel:TensorParallel._prepare_for_model",
            "broadcast_dp_parameters(self._layers, self._hcg, fuse_params=False)",
            "pass",
        ),
        "initialising:",
    ),
    Fault(
        "only the first rank pads a stream's last batch",
        f"{_DATA}data_and_evaluation[stream-dp2-pp2-24]",
        "input sampler",
        Edit(_SHARD, "if not self.drop_last and len(current_batch) > 0", "{} and not self.process_index"),
        "data:",
    ),
    Fault(
        "recompute forgets the tracker's random states",
        f"{_DATA}dropout_with_recompute[gpt-tp2-sp]",
        "dropout in *",
        Edit(
            f"{_RECOMPUTE}.recompute:switch_rng_state_tracker",
            "get_rng_state_tracker().set_states_tracker(tracker)",
            "pass",
        ),
        "dropout:",
    ),
    Fault(
        "each tp rank has its own global seed",
        f"{_DATA}dropout_with_recompute[adapters-dp2-tp2]",
        "dropout in *",
        Edit(
            "paddlenlp.trainer.trainer_utils:set_seed", "paddle.seed(global_seed)", "paddle.seed(local_seed)"
        ),
        "dropout:",
    ),
    Fault(
        "evaluation keeps the labels that pad its last batch",
        f"{_DATA}data_and_evaluation[rows-sharding2-stage2-13]",
        "evaluated eval_mean_label",
        Edit(
            f"{sites.TRAINER}.evaluation_loop",
            "if all_labels is not None: all_labels = nested_truncate(",
            "if False: nested_truncate(",
        ),
        "evaluation:",
    ),
    Fault(
        "tp shards are merged in reverse",
        f"{_CHECKPOINTS}load_and_save[unified-tp2-sharding2]",
        "saved *",
        Edit(
            f"{_CONVERSION}:normal_fuse_merge_tp",
            "if is_column:",
            "if is_column and not weight_list.reverse():",
        ),
        "saving:",
    ),
    Fault(
        "resuming skips steps, not micro-batches",
        f"{_CHECKPOINTS}resume[unified-tp2-pp2]",
        "the data",
        Edit(
            f"{sites.TRAINER}._inner_training_loop",
            "steps_trained_in_current_epoch *= args.gradient_accumulation_steps",
            "pass",
        ),
        "resuming:",
    ),
    Fault(
        "only the first rank restores the learning rate",
        f"{_CHECKPOINTS}resume[unified-pp2-sharding2]",
        "restored learning rate",
        Edit(
            f"{sites.TRAINER}._load_optimizer_and_scheduler",
            "self.lr_scheduler.set_state_dict(",
            "(bool if self.args.process_index else self.lr_scheduler.set_state_dict)(",
        ),
        "resuming:",
    ),
)
