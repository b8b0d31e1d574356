"""What the harness knows of one upstream bug."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.layout import Layout

#: The symptom of a wrong forward pass.
FORWARD = r"first: +(\S*loss|kl) "


@dataclass(frozen=True)
class Bug:
    title: str
    #: A regular expression for the failure's text.
    symptom: str
    #: What its workaround does, if it has one.
    workaround: str | None = None
    #: For a bug that only changes numbers: the layouts that can meet it. Its symptom then fits other faults
    #: too, so it is named only if its workaround makes the check pass.
    silent_under: Callable[[Layout], bool] | None = None
    #: The workaround cannot see that the bug is fixed, and would then make right numbers wrong.
    overcorrects: bool = False
    #: A part of the name of a tensor that the job must have.
    tensor: str = ""

    def can_meet(self, layout: Layout) -> bool:
        return self.silent_under is None or self.silent_under(layout)
