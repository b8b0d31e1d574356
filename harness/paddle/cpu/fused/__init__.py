"""Stand-ins for the kernels that only Paddle's CUDA build has, written in ordinary Paddle ops.

The CPU backend installs them once, and they last until the process ends. Each takes the place of an op in
``paddle._C_ops``, or of a function in one of PaddleNLP's compiled extensions, so the Python around the kernel
runs as it does on a GPU. Being ordinary ops, they get their gradients and their sharding from Paddle, both
eagerly and in a compiled program.
"""

from harness.paddle.cpu.fused import (
    attention,
    fusing_passes,
    linear,
    model_device,
    norms,
    rope,
    split_backward,
)


def install() -> None:
    for part in (attention, fusing_passes, linear, model_device, norms, rope, split_backward):
        part.install()
