"""Where each rank of a job really sat. A framework may order ranks otherwise than `Layout` does."""

from collections.abc import Mapping, Sequence

from harness.errors import HarnessError
from harness.layout import GRID, Layout


class Grid:
    """A layout, with the position that each rank stated."""

    def __init__(self, layout: Layout, coordinates: Sequence[Mapping[str, int]]) -> None:
        self.layout = layout
        self.coordinates = [position(layout, stated) for stated in coordinates]
        self._groups: dict[tuple[str, ...], list[tuple[int, ...]]] = {}
        # There are as many ranks as positions, so distinct positions fill the grid.
        for rank, together in enumerate(self.groups(())):
            if len(together) > 1:
                where = ", ".join(
                    f"{name}={at}"
                    for name, at in self.coordinates[rank].items()
                    if name in GRID and getattr(layout, name) > 1
                )
                raise HarnessError(
                    f"ranks {together[0]} and {together[1]} of {layout} both sit at {where}: "
                    "give each rank its own coordinates in rank.place"
                )

    def groups(self, dimensions: tuple[str, ...]) -> list[tuple[int, ...]]:
        """For each rank, the ranks that differ from it along the dimensions only, the first one slowest."""
        if dimensions not in self._groups:
            keys = [self._elsewhere(at, dimensions) for at in self.coordinates]
            members: dict[tuple[int, ...], list[int]] = {}
            order = [[at[name] for name in (*dimensions, *GRID)] for at in self.coordinates]
            for rank in sorted(range(len(keys)), key=order.__getitem__):
                members.setdefault(keys[rank], []).append(rank)
            groups = {key: tuple(ranks) for key, ranks in members.items()}
            self._groups[dimensions] = [groups[key] for key in keys]
        return self._groups[dimensions]

    def _elsewhere(self, at: Mapping[str, int], dimensions: tuple[str, ...]) -> tuple[int, ...]:
        at = {**at, "dp": at["dp"] // self.layout.ep} if "ep" in dimensions else at
        return tuple(at[name] for name in GRID if name not in dimensions)


def position(layout: Layout, stated: Mapping[str, int]) -> dict[str, int]:
    """Check a rank's coordinates, and derive its place along ep from that along dp."""
    # A trace from release 0.1.0 has no position along these two.
    stated = {"sep": 0, "cp": 0, **stated} if layout.sep == layout.cp == 1 else stated
    for name in GRID:
        if stated.get(name) not in range(degree := getattr(layout, name)):
            raise HarnessError(f"{layout} has {name} positions 0 to {degree - 1}, not {stated.get(name)!r}")
    return {**{name: int(stated[name]) for name in GRID}, "ep": int(stated["dp"]) % layout.ep}
