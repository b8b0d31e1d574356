"""Workarounds for evaluating, saving and resuming."""

import dataclasses
from collections.abc import Sized
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist

from harness.paddle.stages.evaluation import first_rows, global_batch
from harness.paddle.trainers.stage3 import SEGMENT_SIZE
from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around, replace, replaced


@workaround("B51", "paddlenlp.trainer.auto_trainer")
def _save_the_compiled_weights(fix: Application, module: Any) -> None:
    @around(module.AutoTrainer, "_save")
    def save(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(trainer.model_wrapped, dist.DistModel):
            return original(trainer, *arguments, **keywords)
        fix.note()
        weights = trainer.model_wrapped.state_dict("param")
        with replaced(trainer.model, "state_dict", lambda: weights):
            return original(trainer, *arguments, **keywords)


@workaround("B52", "paddlenlp.trainer", "paddleformers.trainer")
def _evaluate_whole_batches(fix: Application, module: Any) -> None:
    def without_the_rest(make_loader: Any, trainer: Any, *given: Any, **named: Any) -> Any:
        dataset = next(iter((*given, *named.values())), None)
        dataset = trainer.eval_dataset if dataset is None else dataset
        batch = global_batch(trainer.args)
        has_rows = isinstance(dataset, Sized) and not isinstance(dataset, paddle.io.IterableDataset)
        if has_rows and len(dataset) > batch and len(dataset) % batch:
            fix.note()
            dataset = first_rows(dataset, len(dataset) // batch * batch)
        return make_loader(trainer, dataset)

    around(module.Trainer, "get_eval_dataloader")(without_the_rest)
    around(module.Trainer, "get_test_dataloader")(without_the_rest)


@workaround("B106", "paddlenlp.trainer.trainer", "paddleformers.trainer.trainer")
def _count_the_whole_stream(fix: Application, module: Any) -> None:
    """Without a length, the Trainer asks the shard how many rows all the ranks have read."""

    @around(module.Trainer, "evaluation_loop")
    def evaluate(original: Any, *arguments: Any, **keywords: Any) -> Any:
        has_length = module.has_length

        def unless_a_shard(data: Any) -> bool:
            if isinstance(data, module.IterableDatasetShard) and data.num_processes > 1 and has_length(data):
                fix.note()
                return False
            return bool(has_length(data))

        with replaced(module, "has_length", unless_a_shard):
            return original(*arguments, **keywords)


@workaround("B55", "paddle")
def _flatten_what_is_loaded(fix: Application, _: Any) -> None:
    @around(dist, "load_state_dict")
    def load(original: Any, state: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        # The tensors are filled in place, so the caller's nested dict gets the values too.
        if all(isinstance(part, dict) for part in state.values()):
            fix.note()
            state = {f"{key}.{name}": tensor for key, part in state.items() for name, tensor in part.items()}
        return original(state, *arguments, **keywords)


@workaround("B111", "paddlenlp.trainer.utils.ckpt_converter")
def _give_each_piece_its_shape(fix: Application, module: Any) -> None:
    @around(module, "_load_state_dict")
    def load(original: Any, target: Any, source: Any, metadata: Any, **keywords: Any) -> Any:
        for each in metadata:
            shapes = {
                (name, tuple(piece.global_offset)): tuple(piece.local_shape)
                for name, pieces in each.state_dict_metadata.items()
                for piece in pieces
            }
            for index in [index for index in each.storage_metadata if index.local_shape is None]:
                fix.note()
                shaped = dataclasses.replace(index, local_shape=shapes[index.tensor_key, index.global_offset])
                each.storage_metadata[shaped] = each.storage_metadata.pop(index)
        return original(target, source, metadata, **keywords)


@workaround("B120", "paddlenlp.trainer")
def _write_the_signal_file(fix: Application, module: Any) -> None:
    @around(module.Trainer, "_ordered_save")
    def save(original: Any, trainer: Any, state: Any, path: str, signal_path: str | None = None) -> None:
        original(trainer, state, path)
        if signal_path:
            fix.note()
            Path(signal_path).write_text("1")


@workaround("B121", "paddlenlp.trainer.utils.ckpt_converter")
def _read_stage3s_weights_as_tensors(fix: Application, module: Any) -> None:
    @around(module.CheckpointConverter, "infer_is_sharding_stage3")
    def infer(original: Any, converter: Any) -> Any:
        stage3 = original(converter)
        for file, weights in converter.cur_rank_loaded_state_dict.items():
            for name in weights if stage3 and file.endswith(".pdparams") else ():
                fix.note()
                weights[name] = weight = paddle.to_tensor(weights[name])
                # The converter tells a sliced weight by Paddle's segment size, and the harness sets another.
                replace(weight, "numel", lambda size=weight.size: size * 2**20 / SEGMENT_SIZE)
        return stage3
