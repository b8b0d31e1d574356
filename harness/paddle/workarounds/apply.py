"""The entry point, which knows every workaround."""

from harness.layout import Layout
from harness.paddle.workarounds import (  # noqa: F401
    adapters,
    experts,
    families,
    gradient_merge,
    preference,
    registry,
    stock_configs,
    training,
    weight_names,
    whole_run,
)
from harness.rank import Rank
from harness.upstream import as_workarounds


def work_around(rank: Rank, *bugs: str, layout: Layout | None = None) -> None:
    """Patch around upstream bugs, by id. Call it before the model and the Trainer's arguments are made."""
    for bug in as_workarounds(bugs):
        registry.apply(registry.Application(bug, rank, layout or rank.layout))
