"""pytest's part in a rank's life: its import, and the exceptions that skip a test."""

import pytest

from harness.launch.hooks import Hook


class PytestHook(Hook):
    """Unpickling it makes a warm server import pytest, which rewritten asserts call into."""

    def is_skip(self, error: BaseException) -> bool:
        return isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
