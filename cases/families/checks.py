"""What is asserted of a table of families, whichever package it is for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from harness import Layout

from ..remote import Jobs
from .family import Family, Model, Run

jobs, untrained, discovery = (Jobs(__package__, module) for module in ("jobs", "untrained", "discovery"))
#: The folder that one card has saved each model in.
_checkpoints: dict[str, Path] = {}


def check_run(parity, launch, tmp_path_factory, model: Model, run: Run) -> None:
    key = repr((model.name, model.recipe))
    if key not in _checkpoints:
        folder = tmp_path_factory.mktemp(model.family)
        launch(jobs.save(model, folder), "single")
        _checkpoints[key] = folder
    folder = _checkpoints[key]
    job = jobs.train if run.job == "train" else getattr(untrained, run.job)
    baseline = job(model, folder, Run("single", api=run.against))
    result = parity(
        job(model.without(run.bug), folder, replace(run, bug=None)), run.layout, baseline=baseline
    )
    if run.switches.get("recompute"):
        assert sum(result.results) > result.baseline_result * Layout.parse(run.layout).tp, (
            "no layer ran twice"
        )


def missing_runs(launch, package: str, families: Iterable[Family]) -> dict[str, set[str]]:
    """The kinds of parallelism that the installed package's models have and the table lacks."""
    [supported] = launch(discovery.supported(package), "single")
    listed = defaultdict(set)
    for family in families:
        listed[family.name].update(word for run in family.runs for word in run.words)
    assert listed.keys() <= supported.keys(), "the table has a model that was not found in the package"
    lacking = {name: words - listed[name] for name, words in supported.items()}
    return {name: words for name, words in lacking.items() if words}
