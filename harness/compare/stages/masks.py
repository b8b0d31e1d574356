"""Dropout's masks, which the arithmetic is compared without."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.compare.verdict import Check
from harness.trace.facts import Mask, observed
from harness.trace.names import name_ranks
from harness.trace.reader import Trace


def check_masks(baseline: Trace | None, other: Trace) -> list[Check]:
    """`baseline` is None where it is another job, which may have no dropout."""
    masks = observed(other, Mask)
    draws: dict[int, dict[int, list[Mask]]] = defaultdict(lambda: defaultdict(list))
    for rank, mask in masks:
        draws[mask.step][rank].append(mask)
    failures: dict[tuple[str, int], Check] = {}
    for step, by_rank in draws.items():
        for mask, problem in (*_replicated(other, by_rank), *_recomputed(by_rank)):
            failures.setdefault((mask.layer, step), Check(f"dropout in {mask.layer}", step, problem=problem))
    step = min(draws, default=min(other.steps, default=0))
    if baseline and (rates := _other_rates([mask for _, mask in masks], baseline)):
        return [Check("dropout in the model", step, problem=rates), *failures.values()]
    return list(failures.values()) or ([Check("dropout in the model", step)] if masks else [])


def _recomputed(by_rank: dict[int, list[Mask]]) -> Iterator[tuple[Mask, str]]:
    for rank, masks in by_rank.items():
        forward: dict[int | None, set[int | None]] = defaultdict(set)
        for mask in masks:
            if not mask.recomputed:
                forward[mask.activation].add(mask.mask)
        # A device may not repeat an activation to the last bit. Any mask of the forward pass then counts.
        drawn = set().union(*forward.values())
        for mask in masks:
            if mask.recomputed and mask.mask not in forward.get(mask.activation, drawn):
                cure = "restore every random state that it draws from"
                yield mask, f"draws another mask on rank {rank} when it is recomputed: {cure}"


def _replicated(trace: Trace, by_rank: dict[int, list[Mask]]) -> Iterator[tuple[Mask, str]]:
    for rank, masks in by_rank.items():
        first = trace.grid.groups(("tp",))[rank][0]
        for theirs, own in zip(by_rank.get(first, ()), masks, strict=False):
            if own.activation is not None and own.activation == theirs.activation and own.mask != theirs.mask:
                yield (
                    own,
                    (
                        f"draws different masks on {name_ranks([first, rank])}, which hold the same "
                        "activation: draw it from a generator that has the same state on every tp rank"
                    ),
                )


def _other_rates(masks: Sequence[Mask], baseline: Trace) -> str | None:
    found = sorted({mask.rate for mask in masks})
    wanted = sorted({mask.rate for _, mask in observed(baseline, Mask)})
    return (
        None if found == wanted else f"drops at the rates {found or [0]}, and the baseline at {wanted or [0]}"
    )
