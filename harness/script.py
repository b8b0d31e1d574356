"""A user's training script as a job. Importable without Paddle."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.rank import Rank


class Script:
    """``Script("run_pretrain.py", "config.json")`` runs as that command would, under any layout.

    The layout takes the place of the script's parallel flags, and the run ends after `steps` updates of its
    Trainer. `batch_size` is the global micro-batch, by default the script's ``per_device_train_batch_size``.
    """

    def __init__(
        self, path: str | os.PathLike[str], *arguments: object, steps: int = 2, batch_size: int | None = None
    ) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise HarnessError(f"there is no script {self.path}; a relative path starts at {Path.cwd()}")
        for name, number in (("steps", steps), ("batch_size", 1 if batch_size is None else batch_size)):
            if not isinstance(number, int) or number < 1:
                raise HarnessError(f"{name} is a whole number, 1 or more, not {number!r}")
        self.arguments = [str(argument) for argument in arguments]
        self.steps, self.batch_size = steps, batch_size

    def __repr__(self) -> str:
        return f"Script({', '.join(map(repr, [str(self.path), *self.arguments]))})"

    def __call__(self, rank: Rank) -> None:
        from harness.paddle.trainers.scripts import run

        run(rank, self.path, self.arguments, self.steps, self.batch_size)
