"""A training script with a flag for each feature that interfaces.py times. No built-in case uses it."""

from dataclasses import dataclass

import numpy as np
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2ForCausalLMPipe

VOCABULARY = 1000


@dataclass
class Options:
    width: int
    depth: int
    length: int
    fused: bool = False
    load: str = ""
    save: str = ""


def rows(count, length):
    tokens = np.random.default_rng(count).integers(VOCABULARY, size=(count, length + 1))
    return [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]


options, args = PdArgumentParser((Options, TrainingArguments)).parse_args_into_dataclasses()
config = Qwen2Config(
    vocab_size=VOCABULARY,
    hidden_size=options.width,
    intermediate_size=3 * options.width,
    num_hidden_layers=options.depth,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=options.length,
    use_cache=False,
)
config.update(dict.fromkeys(("use_flash_attention", "use_fused_rope", "use_fused_rms_norm"), options.fused))
config.tensor_parallel_degree = args.tensor_parallel_degree
config.tensor_parallel_rank = args.tensor_parallel_rank
kind = Qwen2ForCausalLMPipe if args.pipeline_parallel_degree > 1 else Qwen2ForCausalLM
dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
if options.load:
    model = kind.from_pretrained(options.load, config=config, dtype=dtype)
else:
    model = kind.from_config(config, dtype=dtype)
data = {"train_dataset": rows(5000, options.length), "eval_dataset": rows(500, options.length)}
trainer = Trainer(model=model, args=args, **data)
trainer.train()
if args.do_eval:
    trainer.evaluate()
if options.save:
    trainer.save_model(options.save, merge_tensor_parallel=True)
