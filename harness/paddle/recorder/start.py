"""The weights that a run starts from."""

from typing import Any

from harness.paddle.model.partitioning import local, place_weights
from harness.paddle.model.weights import awaits_survey, is_seeded
from harness.rank import EndOfRun, Rank


class StartingWeights:
    """Records the weights that the job made itself, so that a failure starts with them if they differ."""

    def __init__(self, rank: Rank, model: Any) -> None:
        if awaits_survey(rank):
            raise EndOfRun
        self._rank, self._model = rank, model
        known = is_seeded(model) or rank.probe.resume_from
        held = [] if known else [w for w in place_weights(model) if w.parameter._is_initialized()]
        self._copies = [(weight, local(weight.parameter).detach().clone()) for weight in held]

    def record(self, step: int) -> None:
        """Called before each update. Only the first call records anything."""
        if self._copies and not is_seeded(self._model):
            for weight, value in self._copies:
                weight.region.record(self._rank, f"initial {weight.name} (no seed_weights)", value, step)
        self._copies = []
