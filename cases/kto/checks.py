"""The two comparisons that the tables make, each with the proof that it ran what it claims."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from harness import Layout, ParityResult

from ..remote import Jobs
from . import formula
from .settings import Head, Setup


def check_head(parity: Any, setup: Setup, layout: str) -> ParityResult:
    """A head and its loss against the formula."""
    job = Jobs(__package__, "criterion").head(setup)
    result = parity(job, layout, baseline=functools.partial(formula.head, setup=setup.plain()))
    for heads in result.results:
        _require("heads", heads, {_claimed(setup, Layout.parse(layout))})
    return result


def check_trainer(parity: Any, setup: Setup, layout: str) -> ParityResult:
    """A Trainer against one card that trains a dense head by the formula, a whole step in one batch."""
    baseline = Jobs(__package__, "baseline").train(setup.plain())
    result = parity(Jobs(__package__, "jobs").train(setup), layout, baseline=baseline)
    wanted, ranks = Layout.parse(layout), result.results
    # Only a pipeline's last stage has a head.
    _require("heads", set().union(*(ran["heads"] for ran in ranks)), {_claimed(setup, wanted)})
    claims = {
        "split weights": wanted.tp > 1,
        "sequence parallel": wanted.sp,
        "layers": setup.recipe.layers // wanted.pp,
        "sharding stage": wanted.stage if wanted.sharding > 1 else None,
    }
    for ran in ranks:
        for name, claimed in claims.items():
            _require(name, ran[name], claimed)
    assert not result.trace.facts.get("masks"), "dropout is still on, although the Trainer turns it off"
    for step in range(setup.recipe.steps if setup.recipe.clip else 0):
        assert result.tensor("grad_norm", step) > setup.recipe.clip, "the clipping never triggered"
    return result


def _claimed(setup: Setup, layout: Layout) -> Head:
    return replace(setup.head, gathered=setup.head.gathered or layout.tp == 1)


def _require(what: str, found: object, claimed: object) -> None:
    assert found == claimed, f"the numbers match, but the case ran with {what}: {found}, not {claimed}"
