"""What a recorded name says about its tensor: its kind, and so its place in a step."""

#: In the order in which a step computes them. A "value" is the loss, or any name of no other kind.
KINDS = ("loaded", "input", "output", "value", "output_grad", "grad", "grad_norm", "weight")

_STAGES = {
    "loaded ": "loading",
    "initial ": "loading",
    "initialised ": "initialising",
    "restored ": "resuming",
    "input ": "data",
    "dropout in ": "dropout",
    "eval_": "evaluation",
    "evaluated ": "evaluation",
    "saved ": "saving",
}
#: A run evaluates and saves the weights that the step has updated.
_AROUND_A_STEP: dict[str | None, int] = {
    "loading": -3,
    "initialising": -2,
    "resuming": -1,
    "evaluation": len(KINDS),
    "saving": len(KINDS) + 1,
}

#: A recorded name and its step.
Key = tuple[str, int]


def kind_of(name: str) -> str:
    word, space, _ = name.partition(" ")
    if word == "grad_norm" or (space and word in KINDS):
        return word
    return "grad" if name.endswith(".grad") else "value"


def stage_of(name: str) -> str | None:
    """The stage of the run that a name belongs to, or None for training itself."""
    return next((stage for prefix, stage in _STAGES.items() if name.startswith(prefix)), None)


def position(key: Key) -> tuple[int, int]:
    """A sort key for execution order. A stable sort keeps the recording order within a kind."""
    name, step = key
    return step, _AROUND_A_STEP.get(stage_of(name), KINDS.index(kind_of(name)))


def name_ranks(ranks: tuple[int, ...] | list[int]) -> str:
    """``rank 1``, or ``ranks 0, 1 and 3``."""
    words = [str(rank) for rank in ranks]
    if len(words) > 9:
        words[8:] = [f"{len(words) - 8} more"]
    return f"rank {words[0]}" if len(words) == 1 else f"ranks {', '.join(words[:-1])} and {words[-1]}"
