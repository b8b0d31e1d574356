"""Parallel layouts such as ``dp2-tp2-sp``, and where each rank sits in one."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

from harness.errors import LayoutError

Device = Literal["cpu", "gpu"]

#: The dimensions that multiply into the world size, slowest first. This is fleet's default order.
GRID = ("dp", "pp", "sharding", "sep", "cp", "tp")
MAX_LAYOUT_RANKS = 4096

_DEGREES = ("dp", "tp", "pp", "vpp", "sharding", "stage", "ep", "sep", "cp")
_SWITCHES = ("sp", "pir")
_WORD = re.compile(r"([a-z]+)([0-9]{0,9})")


@dataclass(frozen=True)
class Layout:
    """How a job is spread over ranks. ``str(layout)`` is its canonical spelling."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    sharding: int = 1
    stage: int = 1
    ep: int = 1
    sp: bool = False
    pir: bool = False
    sep: int = 1
    cp: int = 1

    def __post_init__(self) -> None:
        for word in _DEGREES:
            if getattr(self, word) < 1:
                raise LayoutError(f"{word} must be 1 or more, not {getattr(self, word)}")
        if self.sp and self.tp == 1:
            raise LayoutError("sp splits the sequence over the tp ranks, so it needs tp2 or more")
        if self.vpp > 1 and self.pp == 1:
            raise LayoutError("vpp splits each pipeline stage, so it needs pp2 or more")
        if self.stage > 3:
            raise LayoutError(f"sharding has stages 1, 2 and 3, not {self.stage}")
        if self.stage > 1 and self.sharding == 1:
            raise LayoutError("stage is sharding's stage, so it needs sharding2 or more")
        if self.dp % self.ep:
            raise LayoutError(f"ep regroups the dp ranks, so ep{self.ep} needs a multiple of it for dp")
        if self.sep > 1 and self.cp > 1:
            raise LayoutError("sep and cp both take fleet's sep dimension, so choose one")
        if self.world_size > MAX_LAYOUT_RANKS:
            factors = " x ".join(f"{name}{getattr(self, name)}" for name in GRID if getattr(self, name) > 1)
            raise LayoutError(f"{factors} is {self.world_size} ranks, and the limit is {MAX_LAYOUT_RANKS}")

    @classmethod
    def parse(cls, text: str | Layout) -> Layout:
        """Read dash-joined words, in any order and letter case."""
        if isinstance(text, Layout):
            return text
        try:
            if not isinstance(text, str):
                raise LayoutError("a layout is text, such as 'dp2-tp2-sp'")
            words = _read_words(text.strip().lower())
            if "stage" in words and "sharding" not in words:
                raise LayoutError("stage is sharding's stage, so it needs sharding2 or more")
            return cls(**words)  # type: ignore[arg-type]
        except LayoutError as error:
            raise LayoutError(f"bad layout {text!r}: {error}") from None

    def __str__(self) -> str:
        values = vars(self)
        degrees = [
            f"{word}{values[word]}"
            for word in _DEGREES
            if values[word] > 1 or (word == "stage" and self.sharding > 1)
        ]
        return "-".join(degrees + [word for word in _SWITCHES if values[word]]) or "single"

    @property
    def world_size(self) -> int:
        return math.prod(getattr(self, name) for name in GRID)

    @property
    def batch_shards(self) -> int:
        """How many parts a global batch is cut into: dp and sharding both split it."""
        return self.dp * self.sharding

    def coordinates(self, rank: int) -> dict[str, int]:
        """The position of a rank along each dimension of `GRID`, and along ep."""
        if not 0 <= rank < self.world_size:
            raise LayoutError(f"{self} has ranks 0 to {self.world_size - 1}, not {rank}")
        position = {}
        for name in reversed(GRID):
            rank, position[name] = divmod(rank, getattr(self, name))
        return {**position, "ep": position["dp"] % self.ep}


def _read_words(text: str) -> dict[str, int]:
    if text == "single":
        return {}
    words: dict[str, int] = {}
    for word in text.split("-"):
        match = _WORD.fullmatch(word)
        name, number = match.groups() if match else ("", "")
        name = "tp" if name == "mp" else name
        if name in words:
            raise LayoutError(f"{name} is given twice")
        if name in _DEGREES:
            if not number:
                raise LayoutError(f"{word} needs a number, as in {word}2")
            words[name] = int(number)
        elif name in _SWITCHES:
            if number:
                raise LayoutError(f"{name} takes no number")
            words[name] = True
        else:
            known = ", ".join([f"{degree}N" for degree in _DEGREES] + list(_SWITCHES))
            raise LayoutError(f"unknown word {word!r}; join {known} with dashes, or write single alone")
    return words
