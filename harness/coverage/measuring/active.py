"""Which coverage measurement, if any, the ranks of this process join."""

import sys

from harness.coverage.measuring.ranks import RankCoverage, RankOutputs

#: Set by the gate, which reads the ranks' files itself.
gate_outputs: RankOutputs | None = None


def rank_hooks() -> list[RankCoverage]:
    outputs = gate_outputs
    if outputs is None and "coverage" in sys.modules:
        from harness.coverage.measuring.parent import join_current_measurement

        outputs = join_current_measurement()
    return [RankCoverage(outputs.scope, outputs)] if outputs else []
