"""What all stand-ins share: how one is put in place, its precision, and how it refuses a call."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import paddle

from harness import changes
from harness.paddle.cpu.fused.one_op import as_one_op
from harness.paddle.cpu.process_group import Tensor
from harness.patching import replace


class RefusedCall(ValueError):
    """A call that the CUDA kernel refuses too, or for which it reads memory that is not the tensor's."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RefusedCall(rule)


def supply(owner: Any, name: str, kernel: Callable[..., Any], *, new: bool = False) -> None:
    """Make ``owner.name`` run `kernel`. ``to_static`` calls it as it is, and does not look inside."""
    # Autocast knows neither custom ops nor the ops of a backward pass.
    listed_as = name if owner.__name__.startswith("paddle.") and "_grad" not in name else None

    @paddle.jit.marker.unified  # type: ignore[untyped-decorator]
    def run(*arguments: Any) -> Any:
        changes.note("stand-in", name)
        try:
            with as_one_op(listed_as, arguments) as cast_arguments:
                return kernel(*cast_arguments)
        except RefusedCall as refusal:
            raise ValueError(f"{name} {refusal}; the CUDA kernel cannot run this call either") from None

    replace(owner, name, run, new=new)


def extension(name: str) -> ModuleType:
    """An empty module in place of one that PaddleNLP's users compile with CUDA."""
    sys.modules[name] = module_from_spec(ModuleSpec(name, None))
    return sys.modules[name]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def is_16_bit(tensor: Tensor) -> bool:
    return dtype_name(tensor) in ("bfloat16", "float16")


def widened(tensor: Tensor) -> Tensor:
    """The kernels compute in float32 when they are given 16 bits."""
    return tensor.astype("float32") if is_16_bit(tensor) else tensor


def rounded(result: Tensor, like: Tensor) -> Tensor:
    """A result as a kernel returns it: rounded once, and contiguous."""
    result = result if result.dtype == like.dtype else result.astype(like.dtype)
    return result.contiguous() if paddle.in_dynamic_mode() and not result.is_contiguous() else result


def constant(tensor: Tensor) -> Tensor:
    """The same values, through which no gradient flows."""
    if not tensor.stop_gradient:
        tensor = tensor.detach() if paddle.in_dynamic_mode() else paddle.assign(tensor)
        tensor.stop_gradient = True
    return tensor


def size(tensor: Tensor, axis: int) -> Any:
    """The length of an axis. A compiled program may know it only when it runs."""
    return tensor.shape[axis] if tensor.shape[axis] >= 0 else paddle.shape(tensor)[axis]


def agree(*shapes: Any) -> bool:
    """Whether shapes are equal as far as they are known."""
    same_rank = len({len(shape) for shape in shapes}) == 1
    return same_rank and all(len(set(sizes) - {-1}) <= 1 for sizes in zip(*shapes, strict=True))


def repeated(tensor: Tensor, axis: int, count: int) -> Tensor:
    """Each entry of an axis `count` times. Unlike ``repeat_interleave``, it keeps a sharded axis sharded."""
    if count == 1:
        return tensor
    times = [count if i == axis + 1 else 1 for i in range(tensor.ndim + 1)]
    return tensor.unsqueeze(axis + 1).tile(times).flatten(axis, axis + 1)
