"""Each collective, written once in NumPy for eager groups and static programs alike."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.collectives.calls import Call
from harness.collectives.transport import Task, Transport

Array = NDArray[Any]
#: Receives the result of a call when it ends.
Sink = Callable[[Any], None]

#: By the value of Paddle's ``ReduceOp``.
REDUCE_OPS = ("sum", "max", "min", "prod", "avg")
_FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "avg": np.add,
}


def dtype_name(array: Array) -> str:
    # Paddle hands bfloat16 to NumPy as its bits, and has no uint16 of its own.
    return "bfloat16" if array.dtype == np.uint16 else array.dtype.name


def fold(parts: Sequence[Array], op: str) -> Array:
    """Reduce in rank order and in the parts' own dtype, so every rank and every run gets the same bits."""
    # An overflow is a result like any other: a loss scaler looks for it.
    with np.errstate(over="ignore", invalid="ignore"):
        total = functools.reduce(functools.partial(_rounded, _FOLDS[op]), parts)
        return _rounded(np.divide, total, len(parts)) if op == "avg" else np.asarray(total)


def _rounded(operation: np.ufunc, left: Array, right: Array | int) -> Array:
    if left.dtype != np.uint16:
        return np.asarray(operation(left, right), left.dtype)
    wide = operation(_from_bfloat16(left), right if isinstance(right, int) else _from_bfloat16(right))
    bits = np.asarray(wide, np.float32).view(np.uint32).astype(np.int64)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)  # Half to even.


def _from_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


@dataclass(frozen=True)
class Collectives:
    """The calls of one group. Roots and peers are positions in `ranks`."""

    transport: Transport
    ranks: tuple[int, ...]
    #: Tells apart groups that have the same members.
    key: object
    #: Where a compiled op came from. Eager calls find their own site.
    site: str = ""

    @property
    def position(self) -> int:
        return self.ranks.index(self.transport.rank)

    def all_reduce(self, array: Array, op: str, sink: Sink) -> Task:
        return self._post("all_reduce", array, op, self._to_all(array), lambda parts: sink(fold(parts, op)))

    def reduce(self, array: Array, root: int, op: str, sink: Sink) -> Task:
        def finish(parts: list[Array]) -> None:
            if self.position == root:
                sink(fold(parts, op))

        return self._post("reduce", array, f"{op}, root {self.ranks[root]}", self._to(root, array), finish)

    def reduce_scatter(self, array: Array, op: str, sink: Sink) -> Task:
        return self._post("reduce_scatter", array, op, self._cut(array), lambda parts: sink(fold(parts, op)))

    def broadcast(self, array: Array, root: int, sink: Sink) -> Task:
        parts = self._to_all(array if self.position == root else None)
        return self._post("broadcast", array, f"root {self.ranks[root]}", parts, lambda got: sink(got[root]))

    def all_gather(self, array: Array, sink: Sink) -> Task:
        """The sink gets a list, as those of `gather` and `all_to_all` do."""
        return self._post("all_gather", array, "", self._to_all(array), sink)

    def gather(self, array: Array, root: int, sink: Sink) -> Task:
        finish = sink if self.position == root else _ignore
        return self._post("gather", array, f"root {self.ranks[root]}", self._to(root, array), finish)

    def scatter(self, like: Array, pieces: Sequence[Array], root: int, sink: Sink) -> Task:
        parts = pieces if self.position == root else self._to_all(None)
        return self._post("scatter", like, f"root {self.ranks[root]}", parts, lambda got: sink(got[root]))

    def all_to_all(self, pieces: Sequence[Array], sink: Sink) -> Task:
        call = Call("all_to_all", self.transport.rank, self.ranks, self._site(), None, dtype_name(pieces[0]))
        return self.transport.post(self.key, call, self._own_copy(pieces), sink)

    def barrier(self) -> Task:
        return self._post("barrier", None, "", self._to_all(None), _ignore)

    def send(self, array: Array, peer: int) -> Task:
        call = self._call("send", (self.transport.rank, self.ranks[peer]), array)
        return self.transport.post(self.key, call, [None, array], _ignore)

    def recv(self, like: Array | None, peer: int, sink: Sink) -> Task:
        call = self._call("recv", (self.ranks[peer], self.transport.rank), like)
        return self.transport.post(self.key, call, [None, None], lambda parts: sink(parts[0]))

    def _post(self, name: str, like: Array | None, detail: str, parts: Sequence[Any], finish: Sink) -> Task:
        call = self._call(name, self.ranks, like, detail)
        return self.transport.post(self.key, call, self._own_copy(parts), finish)

    def _call(self, name: str, ranks: tuple[int, ...], like: Array | None, detail: str = "") -> Call:
        shape, dtype = (None, None) if like is None else (like.shape, dtype_name(like))
        return Call(name, self.transport.rank, ranks, self._site(), shape, dtype, detail)

    def _own_copy(self, parts: Sequence[Any]) -> list[Any]:
        # The other parts are copied by being sent. This one may alias the output.
        return [
            part.copy() if i == self.position and part is not None else part for i, part in enumerate(parts)
        ]

    def _to_all(self, array: Array | None) -> list[Array | None]:
        return [array] * len(self.ranks)

    def _to(self, root: int, array: Array) -> list[Array | None]:
        return [array if position == root else None for position in range(len(self.ranks))]

    def _cut(self, array: Array) -> list[Array]:
        return np.split(array if len(array) % len(self.ranks) == 0 else array.reshape(-1), len(self.ranks))

    def _site(self) -> str:
        return self.site or _call_site(sys._getframe())


def _ignore(parts: object) -> None:
    pass


@functools.cache
def _is_internal(path: str) -> bool:
    places = (
        "/harness/collectives/",
        "/harness/paddle/cpu/",
        "/harness/patching.py",
        "/paddle/distributed/communication/",
        "/contextlib.py",
    )
    return any(place in path for place in places)


def _call_site(frame: FrameType | None) -> str:
    """The innermost caller and, if that is in Paddle, the code that called Paddle."""
    places: list[str] = []
    while frame is not None:
        path, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        in_paddle = module.startswith("paddle.")
        if not _is_internal(path) and not (places and in_paddle):
            places.append(f"{path}:{frame.f_lineno}")
            if not in_paddle:
                break
        frame = frame.f_back
    return ", from ".join(places)
