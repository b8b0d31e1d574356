"""The dtypes that this process's matrix products have come out in: the precision that it really computes in.

`observe` hooks the ops for the rest of the process. Whoever wraps those ops later calls it again, since only
the outermost hook sees the dtype that the caller gets.
"""

from typing import Any

import paddle

from harness.patching import around

_OPS = ("matmul", "bmm", "einsum", "linear", "linear_v2", "fused_gemm_epilogue", "conv2d", "conv3d")

dtypes: set[str] = set()


def observe() -> None:
    for name in _OPS:
        around(paddle._C_ops, name)(_noting_dtype)
    around(paddle.Tensor, "__matmul__")(_noting_dtype)


def _noting_dtype(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    results = op(*arguments, **keywords)
    product = results[0] if isinstance(results, list | tuple) else results
    dtypes.add(product.dtype.name.lower())
    return results
