"""A pretraining script in the manner of PaddleNLP's own. It knows nothing of the harness."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe


@dataclass
class ModelArguments:
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    seq_length: int = 2048
    fuse_attention_qkv: bool = False
    fuse_attention_ffn: bool = False
    virtual_pp_degree: int = 1


class Corpus(paddle.io.Dataset):
    def __init__(self, config):
        self.rows = np.random.default_rng(0).integers(config.vocab_size, size=(1000, config.seq_length + 1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index, :-1], "labels": self.rows[index, 1:]}


def main():
    parser = PdArgumentParser((ModelArguments, TrainingArguments))
    if Path(sys.argv[1]).suffix == ".json":
        model_args, args = parser.parse_json_file_and_cmd_lines()
    else:
        model_args, args = parser.parse_args_into_dataclasses()

    config = LlamaConfig(**vars(model_args), use_cache=False)
    # The constructor turns these two off, whatever it is given.
    config.fuse_attention_qkv = model_args.fuse_attention_qkv
    config.fuse_attention_ffn = model_args.fuse_attention_ffn
    config.tensor_parallel_degree = args.tensor_parallel_degree
    config.tensor_parallel_rank = args.tensor_parallel_rank
    config.sequence_parallel = args.sequence_parallel
    model = (LlamaForCausalLMPipe if args.pipeline_parallel_degree > 1 else LlamaForCausalLM)(config)

    trainer = Trainer(model=model, args=args, train_dataset=Corpus(config))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
