"""How the job initialised its random weights: their copies, their shards and their spread."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.compare.verdict import Check
from harness.trace.facts import MadeWeight, observed
from harness.trace.names import name_ranks
from harness.trace.reader import Trace

_Held = Sequence[tuple[int, MadeWeight]]
#: Fewer values than this may be equal, or have any spread, by chance.
_FEW = 16
#: The gains of Xavier's and Kaiming's initialisers, the last with LoRA's negative slope.
_GAINS = (1, math.sqrt(2), 1 / math.sqrt(3))


def check_initialising(baseline: Trace | None, other: Trace) -> list[Check]:
    """`baseline` is None where it is another job, which may initialise as it likes."""
    held = observed(other, MadeWeight)
    single = {made.name: made for _, made in observed(baseline, MadeWeight)} if baseline else {}
    by_name = defaultdict(list)
    for rank, made in held:
        by_name[made.name].append((rank, made))
    failures = [
        Check(f"initialised {name}", 0, problem=problem)
        for name, parts in by_name.items()
        for problem in [*_copies(parts), *_shards(parts), *_spread(parts, single.get(name))][:1]
    ]
    return failures or ([Check("initialised weights", 0)] if held else [])


def _copies(parts: _Held) -> Iterator[str]:
    for _, made in parts:
        copies = {rank: copy.digest for rank, copy in parts if copy.part == made.part}
        if made.wrapped and len(set(copies.values())) > 1:
            disagree = f"has copies that disagree on {name_ranks(list(copies))} after fleet wrapped the model"
            yield f"{disagree}: a broadcast is missing, or it is wrongly marked is_distributed"


def _shards(parts: _Held) -> Iterator[str]:
    for (rank, made), (at, other) in itertools.combinations(parts, 2):
        drawn = made.spread and math.prod(made.local_shape) >= _FEW
        if drawn and made.part != other.part and made.digest == other.digest:
            cure = "draw each under get_rng_state_tracker().rng_state(), or load each rank's own slice"
            yield f"has identical shards on {name_ranks([rank, at])}: {cure}"


def _spread(parts: _Held, whole: MadeWeight | None) -> Iterator[str]:
    for rank, made in parts:
        if whole and not _spread_fits(made, whole):
            yield f"has a spread of {made.spread:.3g} on rank {rank}, and one card's is {whole.spread:.3g}"


def _spread_fits(made: MadeWeight, whole: MadeWeight) -> bool:
    size = min(math.prod(made.local_shape), math.prod(whole.local_shape))
    if size < _FEW:
        return True
    # Six standard errors of the ratio of two samples' deviations.
    margin = math.exp(6 / math.sqrt(size))

    def near(found: float, wanted: float) -> bool:
        return wanted / margin <= found <= wanted * margin

    # Paddle's own initialisers take their fans from the shard that they fill (B50).
    return near(made.spread, whole.spread) or any(
        near(whole.spread, gain / math.sqrt(fan)) and near(made.spread, gain / math.sqrt(local_fan))
        for gain in _GAINS
        for fan, local_fan in zip(_fans(whole.local_shape), _fans(made.local_shape), strict=True)
    )


def _fans(shape: tuple[int, ...]) -> tuple[float, float, float]:
    """In, out and their mean."""
    field = math.prod(shape[2:])
    first, last = shape[0] * field, shape[min(1, len(shape) - 1)] * field
    return first, last, (first + last) / 2
