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
        f"{_DATA}dropout_with_recompute[adapters-tp2]",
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
