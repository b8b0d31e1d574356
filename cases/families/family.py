"""The rows of a table of families, and the cases that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from harness import Layout

from ..data import Sample
from ..recipe import Recipe


@dataclass(frozen=True)
class Run:
    """One layout of a family."""

    layout: str
    #: The end of the test's id.
    label: str = ""
    #: Config fields that change how a step is run and not its result, so the baseline has none.
    switches: Mapping[str, Any] = field(default_factory=dict)
    #: Config fields that make it another model, which costs another checkpoint and baseline.
    config: Mapping[str, Any] = field(default_factory=dict)
    #: Fields of the `Recipe`, at the same cost.
    recipe: Mapping[str, Any] = field(default_factory=dict)
    #: "auto" for the class in ``modeling_auto.py``, and "network" for that in ``modeling_network.py``.
    api: str = "fleet"
    #: The `api` of the baseline.
    against: str = "fleet"
    #: "train", or a job in ``untrained.py``.
    job: str = "train"
    #: Neither side gets a workaround.
    stock: bool = False
    #: The form of the checkpoint: "shards" of safetensors, one "safetensors" file, or "pdparams".
    files: str = "shards"
    #: A `known_bug` mark. The layout gets every workaround of its family but that bug's.
    bug: Any = None

    @property
    def words(self) -> set[str]:
        """The kinds of parallelism that it runs, such as "fleet tp"."""
        layout = Layout.parse(self.layout)
        on = {"tp": layout.tp > 1, "sp": layout.sp, "pp": layout.pp > 1}
        return {f"{self.api} {word}" for word in on if on[word]}


@dataclass(frozen=True)
class Family:
    #: The folder under ``transformers/``.
    name: str
    #: The one-card class in its ``modeling.py``.
    model: str
    #: The config's fields, beside the sizes that `Recipe` gives.
    config: Mapping[str, Any]
    runs: Iterable[Run]
    workarounds: str = ""
    #: Gives a row's further inputs, from its length.
    inputs: Callable[[int], Sample] | None = None
    #: Fields of the `Recipe`, for all its runs.
    recipe: Mapping[str, Any] = field(default_factory=dict)
    #: Why CPU ranks cannot run it.
    gpu_only: str = ""


@dataclass(frozen=True)
class Model:
    """What one card trains. Runs of equal models share a checkpoint and a baseline."""

    package: str
    family: str
    name: str
    recipe: Recipe
    workarounds: tuple[str, ...] = ()
    inputs: Callable[[int], Sample] | None = None

    def without(self, bug: Any) -> Model:
        """Without the workaround for a `known_bug` mark."""
        return replace(self, workarounds=tuple(w for w in self.workarounds if not bug or w != bug.args[0]))


def model_of(package: str, family: Family, run: Run) -> Model:
    fields = {"batch": 3, "clip": 0.5, "uneven": True, **family.recipe, **run.recipe}
    recipe = Recipe(config={**family.config, **run.config}, **fields)
    workarounds = () if run.stock else tuple(family.workarounds.split())
    return Model(package, family.name, family.model, recipe, workarounds, family.inputs)


def cases(package: str, families: Iterable[Family]) -> list[Any]:
    """A ``pytest.param`` of a model and a run, for each run of each family."""
    return [
        pytest.param(model_of(package, family, run), run, id=_id(family, run), marks=_marks(family, run))
        for family in families
        for run in family.runs
    ]


def _marks(family: Family, run: Run) -> list[Any]:
    return list(filter(None, (run.bug, family.gpu_only and pytest.mark.multigpu(gpu_only=family.gpu_only))))


def _id(family: Family, run: Run) -> str:
    api, bug = "" if run.api == "fleet" else run.api, run.bug and run.bug.args[0]
    job = run.job if run.job in ("decode", "reload") else ""
    return "-".join(filter(None, (bug, family.name, api, run.layout, job, run.label)))
