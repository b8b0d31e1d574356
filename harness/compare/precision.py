"""The precision that a run was meant to compute in, and whether it did."""

from harness.trace.names import name_ranks
from harness.trace.reader import Trace

#: Coarsest first.
HALF = ("bfloat16", "float16")


def half_precision(trace: Trace) -> str | None:
    """The half precision that a run declared, or else was seen to compute in."""
    declared = [trace.facts.get("precision")]
    seen = [dtype for rank in trace.ranks for dtype in rank.facts.get("computed_in", ())]
    return next((dtype for named in (declared, seen) for dtype in HALF if dtype in named), None)


def wrong_precision(baseline: Trace, other: Trace) -> str | None:
    """A run that was meant to compute in half precision, and on some rank never did."""
    for trace, meant in (
        (baseline, half_precision(baseline)),
        (other, half_precision(other) or half_precision(baseline)),
    ):
        seen = {rank.rank: rank.facts.get("computed_in") for rank in trace.ranks}
        if meant and (ranks := [rank for rank, dtypes in seen.items() if dtypes and meant not in dtypes]):
            who = "the baseline" if trace is baseline else f"{name_ranks(ranks)} of {trace.layout}"
            dtypes = " and ".join(seen[ranks[0]] or ())
            return (
                f"the job was meant to run in {meant}, but {who} computed in {dtypes}: "
                f"autocast is off there, or the device lacks {meant}"
            )
    return None
