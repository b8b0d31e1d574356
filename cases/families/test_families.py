"""Each family loads one card's checkpoint under each of its layouts, and trains as one card does."""

import pytest

from .adapters_table import ADAPTED
from .checks import check_run, missing_runs
from .family import cases
from .paddlenlp_table import FAMILIES

pytestmark = pytest.mark.multigpu


@pytest.mark.parametrize(("model", "run"), cases("paddlenlp", FAMILIES))
def test_family(parity, launch, tmp_path_factory, model, run):
    check_run(parity, launch, tmp_path_factory, model, run)


@pytest.mark.parametrize(("model", "run"), cases("paddlenlp", ADAPTED))
def test_adapters(parity, launch, tmp_path_factory, model, run):
    check_run(parity, launch, tmp_path_factory, model, run)


def test_the_table_has_every_parallel_model(launch):
    assert missing_runs(launch, "paddlenlp", FAMILIES) == {}
