"""Dropout in a recorded run."""

from typing import Any

import paddle

from harness.errors import HarnessError
from harness.patching import around


def refuse_dropout() -> None:
    @around(paddle._C_ops, "dropout")
    def dropout(original: Any, x: Any, seed: Any, rate: Any, is_test: bool, *rest: Any) -> Any:
        if not is_test and not (isinstance(rate, int | float) and rate == 0):
            raise HarnessError(
                f"dropout is live (p={rate}), and no two layouts draw the same masks; "
                "set the model's dropout to 0"
            )
        return original(x, seed, rate, is_test, *rest)
