"""The tensors that Paddle's NCCL process group refuses."""

from collections.abc import Sequence
from typing import Any

from harness.collectives.calls import CollectiveError

#: These are made of sends and receives, which may be empty. Each tensor of a list travels as it is.
#: The other calls first join a list into one new tensor, so the strides of its items do not matter.
_POINT_TO_POINT = ("send", "recv", "gather", "all_to_all")


def check_arguments(call: str, *arguments: Any) -> None:
    for argument in arguments:
        listed = isinstance(argument, Sequence)
        for tensor in argument if listed else [argument]:
            if 0 in tensor.shape:
                if call not in _POINT_TO_POINT:
                    raise CollectiveError(
                        f"{call} was given an empty tensor, of shape {list(tensor.shape)}, "
                        "which NCCL refuses; leave the call out on every rank"
                    )
            elif not tensor.is_contiguous() and (call in _POINT_TO_POINT or not listed):
                raise CollectiveError(
                    f"{call} was given a tensor that is not contiguous, of shape {list(tensor.shape)} and "
                    f"strides {list(tensor.get_strides())}, which NCCL refuses; call .contiguous() on it"
                )
