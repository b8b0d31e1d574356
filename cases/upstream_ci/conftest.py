"""A failed proof shows its values."""

import pytest

pytest.register_assert_rewrite(f"{__package__}.checks")
