"""For `false_alarms`: the comparisons in half precision, and the smallest gradient error that one catches."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.comparisons import Comparison, case_ids, comparison
from cases.recipe import O2, Recipe
from harness import Rank
from harness.compare.calibration import read_calibration
from harness.compare.judge import judge
from harness.parity import ParityResult
from harness.rank import recording
from harness.trace.names import kind_of
from harness.trace.reader import read_trace

#: The relative errors that are tried, from 0.1% to 8%.
ERRORS = tuple(n * unit for unit in (1e-4, 1e-3) for n in (10, 15, 20, 30, 40, 50, 60, 80))


def comparisons(precision: str) -> dict[str, Comparison]:
    """Each built-in case in this precision, and two models that are in none of them."""
    always = {"bfloat16": "test_bfloat16_", "float16": "test_overflow_on_one_rank"}[precision]
    chosen = [case for case in case_ids() if f"-{precision}]" in case or always in case]
    recipe = Recipe(precision=precision, clip=1.0, arguments=O2)
    others = {
        f"{family}[{layout}]": Comparison(job := functools.partial(_train, family, recipe), layout, job)
        for family, layout in (("Qwen2", "tp2-sp"), ("GPT", "dp2-tp2"))
    }
    return {case: comparison(case) for case in chosen} | others


def _train(family: str, recipe: Recipe, rank: Rank) -> None:
    from paddlenlp import transformers
    from paddlenlp.trainer import Trainer, TrainingArguments

    from cases.training import arguments, model_config, train_on_text
    from harness.paddle import seed_weights

    options = TrainingArguments(**arguments(rank, recipe))
    config = model_config(getattr(transformers, f"{family}Config"), rank, recipe)
    config.num_key_value_heads = recipe.heads // 2
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    seed_weights(rank, model)
    train_on_text(rank, recipe, Trainer, model=model, args=options)


def smallest_caught(result: ParityResult) -> dict[str, float]:
    """For each gradient, the least of `ERRORS` that fails it, whether it is too large or too small."""
    # A gradient that is all rounding error, as a key bias's is, has no factor to get wrong.
    names = {c.name for c in result.verdict.checks if kind_of(c.name) == "grad" and c.scale > c.allowed}
    least: dict[str, float] = {}
    for error in ERRORS:
        if left := names - least.keys():
            least |= dict.fromkeys(
                _failing(result, left, 1 + error) & _failing(result, left, 1 - error), error
            )
    return dict.fromkeys(names, float("inf")) | least


def _failing(result: ParityResult, names: Iterable[str], factor: float) -> set[str]:
    """Those of the gradients that fail once the layout's trace has them multiplied by the factor."""
    baseline = result.baseline_trace
    with tempfile.TemporaryDirectory() as folder:
        with recording(Path(folder)) as rank:
            for name, step in result.trace.pieces:
                if kind_of(name) in ("grad", "grad_norm"):
                    rank.record(
                        name,
                        result.tensor(name, step).astype("float32") * (factor if name in names else 1),
                        step=step,
                    )
        verdict = judge(baseline, read_trace(Path(folder)), calibration=read_calibration(baseline, True))
    return {check.name for check in verdict.failures}.intersection(names)
