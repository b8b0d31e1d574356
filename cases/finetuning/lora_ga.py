"""LoRA-GA, which starts the adapters from the singular vectors of the whole model's gradients."""

from __future__ import annotations

import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.peft.lora.loraga_utils import LoRAGATrainer, loraga_svd_reinit
from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers import LlamaForCausalLM

from harness import Rank
from harness.paddle import seed_weights

from ..data import stack, text
from ..recipe import Recipe
from ..training import Rows, arguments, llama_config


def initialise(rank: Rank, recipe: Recipe) -> None:
    """The gradient is the mean over the whole set, so the sampler's order does not matter."""
    options = TrainingArguments(**arguments(rank, recipe))
    base = LlamaForCausalLM(llama_config(rank, recipe))
    seed_weights(rank, base)
    rows = Rows(text(recipe, rank.seed))
    trainer = LoRAGATrainer(
        recipe.steps, False, model=base, args=options, train_dataset=rows, data_collator=stack
    )
    gradients = trainer.estimate_gradient(base)
    model = LoRAModel(base, LoRAConfig(target_modules=[".*(v|down)_proj"], r=2, loraga=True))
    paddle.seed(rank.seed)  # The decomposition starts from a random matrix.
    loraga_svd_reinit(model, gradients, stable_gamma=4, training_args=options)
    for name, weight in base.state_dict().items():
        if "v_proj" in name or "down_proj" in name:
            rank.record(name, weight, split={"tp": weight.split_axis} if weight.is_distributed else None)
