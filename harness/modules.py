"""Which modules a rank has imported since its warm server forked it.

Touching every module would make a forked rank copy much of its memory. So what needs them all looks once in
the server, before the first fork, and in a rank only at the newer ones.
"""

import itertools
import sys
from typing import Any

#: An item of `sys.modules`.
Entry = tuple[str, Any]


def imported_since(newest: Entry | None = None) -> list[Entry]:
    """The modules after `newest`, oldest first. All of them, if that one is gone."""
    # An import puts its module at the end of `sys.modules`.
    return list(itertools.takewhile((newest or ()).__ne__, reversed(sys.modules.items())))[::-1]
