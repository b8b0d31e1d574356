"""The Trainer on the plain Llama, with sharding's switches."""

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaForCausalLM

from harness import Rank
from harness.paddle import seed_weights

from ..recipe import Recipe
from ..training import arguments, llama_config, train_on_text


def train(rank: Rank, recipe: Recipe, switches: str) -> None:
    """`switches` is the Trainer's ``sharding_parallel_config``."""
    # The arguments refuse overlap with a log at every step.
    options = TrainingArguments(**arguments(rank, recipe, sharding_parallel_config=switches, logging_steps=2))
    model = LlamaForCausalLM(llama_config(rank, recipe))
    seed_weights(rank, model, precision=recipe.precision)
    train_on_text(rank, recipe, Trainer, model=model, args=options)
