"""The manual's table of twins says what the cases do."""

import re
from pathlib import Path

from cases.upstream_ci.table import TWINS


def test_the_page_has_a_true_row_for_each_of_the_28_cases():
    page = (Path(__file__).parents[1] / "docs" / "upstream-ci.md").read_text()
    rows = {name: rest.split(" | ") for name, rest in re.findall(r"^\| `(ll\S+)` \| (.*) \|$", page, re.M)}
    assert list(rows) == list(dict.fromkeys(twin.upstream for twin in TWINS))
    assert len(rows) == 28
    for name, (layouts, precision, micro_batches, _, result) in rows.items():
        twins = [twin for twin in TWINS if twin.upstream == name]
        recipe = twins[0].recipe
        assert set(re.findall("`(.*?)`", layouts)) == {twin.layout for twin in twins}
        assert precision == recipe.precision + ", master" * recipe.arguments.get("amp_master_grad", False)
        assert int(micro_batches) == recipe.accumulation
        bugs = {bug for twin in twins for bug in re.findall(r"\bB\d+", f"{twin.id} {twin.workarounds}")}
        assert set(re.findall(r"B\d+", result)) == bugs
