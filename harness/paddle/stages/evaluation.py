"""Recording what a Trainer reports when it evaluates or predicts, and keeping a script's evaluation short."""

import re
from collections import Counter
from collections.abc import Mapping, Sized
from numbers import Real
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from harness import changes
from harness.patching import around
from harness.rank import Rank
from harness.trace.facts import Evaluation

#: What a Trainer reports beside the model's quality.
_BOOKKEEPING = re.compile(r"(^|_)(runtime|time|seconds?|speed|mem|memory|epoch|global_step|tflops)(_|$)")
#: A script evaluates this many whole global batches of a larger set, and the rows that fill no batch.
_BATCHES = 2


def watch_evaluation(rank: Rank, trainer: Any) -> None:
    evaluations: Counter[tuple[int, str]] = Counter()

    def note_set(loop: Any, *arguments: Any, **keywords: Any) -> Any:
        dataset = getattr(arguments[0] if arguments else keywords.get("dataloader"), "dataset", None)
        batch = trainer.args.per_device_eval_batch_size * trainer.args.dataset_world_size
        rank.observe(Evaluation(_step(trainer), _length(dataset), batch))
        return loop(*arguments, **keywords)

    def record(evaluate: Any, *arguments: Any, **keywords: Any) -> Any:
        result, step = evaluate(*arguments, **keywords), _step(trainer)
        # Under `distributed_dataloader` a rank without the set cuts its results to no rows, and gets NaN.
        metrics = getattr(result, "metrics", result) if trainer.args.should_load_dataset else {}
        for name, value in _shared(rank, metrics).items():
            evaluations[step, name] += 1
            again = f" ({count})" if (count := evaluations[step, name]) > 1 else ""
            rank.record(f"evaluated {name}{again}", np.float32(value), step=step)
        return result

    around(trainer, "evaluation_loop")(note_set)
    around(trainer, "evaluate")(record)
    around(trainer, "predict")(record)


def shorten_evaluation(rank: Rank, trainer: Any) -> None:
    """Evaluate a few batches, in the micro-batches of training, which is how a pipeline must evaluate.

    The loss of a batch is a mean, so the loss of a set depends on which rows share a batch.
    """
    arguments = trainer.args
    batch = global_batch(arguments)
    # PaddleNLP's pipeline cuts a batch into its micro-batches. PaddleFormers' reads them one by one.
    if rank.layout.pp == 1 or hasattr(arguments, "pipeline_model_parallel_size"):
        arguments.per_device_eval_batch_size = arguments.per_device_train_batch_size
    reads = batch // (arguments.per_device_eval_batch_size * arguments.dataset_world_size)

    def shortened(make_loader: Any, *given: Any, **named: Any) -> Any:
        dataset = next(iter((*given, *named.values())), None)
        dataset = trainer.eval_dataset if dataset is None else dataset
        changes.note("override", "evaluation reads the micro-batches of training")
        rows = _length(dataset) or 0
        if (kept := _BATCHES * batch + rows % batch) < rows:
            changes.note("override", f"evaluation reads the first {kept} of {rows} rows")
            dataset = first_rows(dataset, kept)
        return make_loader(dataset)

    def limited(loop: Any, *given: Any, max_eval_iters: int = -1, **named: Any) -> Any:
        iterations = min(max_eval_iters, _BATCHES) * reads if max_eval_iters > 0 else max_eval_iters
        return loop(*given, max_eval_iters=iterations, **named)

    def choose_best(save: Any, model: Any, metrics: Any = None, **named: Any) -> Any:
        best = f"eval_{arguments.metric_for_best_model}".replace("eval_eval_", "eval_")
        if metrics and arguments.metric_for_best_model and best not in metrics and rank.layout.pp > 1:
            changes.note("override", f"metric_for_best_model=loss, since a pipeline reports no {best}")
            arguments.metric_for_best_model, arguments.greater_is_better = "loss", False
        return save(model, metrics=metrics, **named)

    around(trainer, "_save_checkpoint")(choose_best)
    around(trainer, "get_eval_dataloader")(shortened)
    around(trainer, "get_test_dataloader")(shortened)
    around(trainer, "evaluation_loop")(limited)


def global_batch(arguments: Any) -> int:
    """The rows of one step, which are the same under any layout."""
    shares = arguments.dataset_world_size * arguments.gradient_accumulation_steps
    return int(arguments.per_device_train_batch_size * shares)


def first_rows(dataset: Any, count: int) -> Any:
    # The Trainer drops the unused columns of a Hugging Face data set, so that has to stay one.
    select = getattr(dataset, "select", None)
    return select(range(count)) if select else paddle.io.Subset(dataset, range(count))


def _step(trainer: Any) -> int:
    return max(int(trainer.state.global_step) - 1, 0)


def _length(dataset: Any) -> int | None:
    streamed = isinstance(dataset, paddle.io.IterableDataset)
    return len(dataset) if isinstance(dataset, Sized) and not streamed else None


def _shared(rank: Rank, metrics: Any) -> dict[str, float]:
    """This rank's numbers, and the first rank's where a Trainer keeps them there alone."""
    reported = metrics.items() if isinstance(metrics, Mapping) else ()
    own = {name: float(v) for name, v in reported if isinstance(v, Real) and not _BOOKKEEPING.search(name)}
    first = [own]
    if rank.world_size > 1:
        dist.broadcast_object_list(first, 0)
    return first[0] | own
