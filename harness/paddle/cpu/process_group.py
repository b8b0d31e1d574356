"""An eager process group with the methods of Paddle's NCCL one, on the transport."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from harness.collectives.calls import CollectiveError
from harness.collectives.operations import REDUCE_OPS, Array, Collectives, Sink
from harness.collectives.transport import Task, Transport
from harness.errors import HarnessError
from harness.paddle.cpu.nccl_rules import check_arguments

Tensor = Any
Tensors = Tensor | Sequence[Tensor]


class MissingCollective(HarnessError, AttributeError):
    """The CPU backend does not supply a call."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the CPU backend has no {name}; this job needs GPUs")

    def __reduce__(self) -> tuple[Any, ...]:
        return HarnessError, self.args


def memory(tensor: Tensor) -> Array:
    """A tensor's own storage. Writing to it bypasses autograd and keeps aliases, as NCCL does."""
    tensor = tensor._local_value() if tensor.is_dist() else tensor
    dtype = np.dtype(paddle.base.data_feeder.convert_dtype(tensor.dtype))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    if not tensor._is_initialized():
        raise CollectiveError(f"a collective was given {tensor.name}, which holds no memory")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": dtype.str,
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.get_strides()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor.detach()))


def _write(target: Array, value: Array) -> None:
    if target.size != value.size or target.dtype != value.dtype:
        raise CollectiveError(
            f"a collective gives {value.dtype}{list(value.shape)}, "
            f"but its output tensor is {target.dtype}{list(target.shape)}"
        )
    target[...] = value.reshape(target.shape)


def _into(tensor: Tensor) -> Sink:
    return functools.partial(_write, memory(tensor))


def _each_into(targets: Sequence[Array]) -> Sink:
    def sink(parts: Sequence[Array]) -> None:
        for target, part in zip(targets, parts, strict=True):
            _write(target, part)

    return sink


def _blocking(method: Callable[..., Task]) -> Callable[..., Task]:
    """Give a method Paddle's last argument, ``sync_op``."""
    count = method.__code__.co_argcount - 1

    def call(self: "ProcessGroup", *arguments: Any, sync_op: bool = True) -> Task:
        task = method(self, *arguments[:count])
        if arguments[count] if len(arguments) > count else sync_op:
            task.wait()
        return task

    return call


class ProcessGroup:
    """Stands where ``core.ProcessGroupGloo`` would, which lacks half of these calls."""

    def __init__(self, transport: Transport, rank: int, size: int, group_id: int) -> None:
        self._transport, self._rank, self._size, self._id = transport, rank, size, group_id
        self._coalescing = ExitStack()

    @functools.cached_property
    def collectives(self) -> Collectives:
        # Paddle names the members only after it has made the group.
        return Collectives(self._transport, tuple(dist.collective._get_group_map()[self._id].ranks), self._id)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "GLOO"

    @_blocking
    def all_reduce(self, tensor: Tensor, op: Any) -> Task:
        check_arguments("all_reduce", tensor)
        return self.collectives.all_reduce(memory(tensor), REDUCE_OPS[int(op)], _into(tensor))

    @_blocking
    def reduce(self, tensor: Tensor, root: int, op: Any) -> Task:
        check_arguments("reduce", tensor)
        return self.collectives.reduce(memory(tensor), root, REDUCE_OPS[int(op)], _into(tensor))

    @_blocking
    def reduce_scatter(self, out: Tensor, tensors: Tensors, op: Any) -> Task:
        check_arguments("reduce_scatter", out, tensors)
        whole = np.stack(self._pieces(tensors)) if isinstance(tensors, Sequence) else memory(tensors)
        return self.collectives.reduce_scatter(whole, REDUCE_OPS[int(op)], _into(out))

    @_blocking
    def broadcast(self, tensor: Tensor, root: int) -> Task:
        check_arguments("broadcast", tensor)
        return self.collectives.broadcast(memory(tensor), root, _into(tensor))

    @_blocking
    def all_gather_into_tensor(self, out: Tensors, tensor: Tensor) -> Task:
        check_arguments("all_gather", out, tensor)
        return self.collectives.all_gather(memory(tensor), self._joined_into(out))

    def all_gather(self, first: Tensors, second: Tensor, sync_op: bool = False) -> Task:
        # Paddle overloads the name: (outputs, input, sync_op), and the older (input, output).
        out, tensor = (first, second) if isinstance(first, Sequence) else (second, first)
        return self.all_gather_into_tensor(out, tensor, sync_op)

    @_blocking
    def all_gather_partial(self, out: Tensor, tensor: Tensor, count: int, position: int) -> Task:
        check_arguments("all_gather", out, tensor)
        return self.collectives.all_gather(_part(tensor, count, position), self._joined_into(out))

    def gather(self, tensor: Tensor, out: Tensors, root: int, sync_op: bool, on_calc_stream: bool) -> Task:
        check_arguments("gather", out, tensor)
        task = self.collectives.gather(memory(tensor), root, self._joined_into(out))
        if sync_op:
            task.wait()
        return task

    @_blocking
    def scatter(self, out: Tensor, tensors: Tensors, root: int) -> Task:
        check_arguments("scatter", out, tensors)
        pieces = self._pieces(tensors) if self._rank == root else []
        return self.collectives.scatter(memory(out), pieces, root, _into(out))

    @_blocking
    def all_to_all(self, out: Tensors, tensors: Tensors) -> Task:
        check_arguments("all_to_all", out, tensors)
        return self.collectives.all_to_all(self._pieces(tensors), _each_into(self._pieces(out)))

    @_blocking
    def all_to_all_single(self, out: Tensor, tensor: Tensor, out_sizes: list[int], sizes: list[int]) -> Task:
        check_arguments("all_to_all", out, tensor)
        return self.collectives.all_to_all(
            self._pieces(tensor, sizes), _each_into(self._pieces(out, out_sizes))
        )

    @_blocking
    def send(self, tensor: Tensor, peer: int) -> Task:
        check_arguments("send", tensor)
        return self.collectives.send(memory(tensor), peer)

    @_blocking
    def recv(self, tensor: Tensor, peer: int) -> Task:
        check_arguments("recv", tensor)
        return self.collectives.recv(memory(tensor), peer, _into(tensor))

    @_blocking
    def send_partial(self, tensor: Tensor, peer: int, count: int, position: int) -> Task:
        check_arguments("send", tensor)
        return self.collectives.send(_part(tensor, count, position), peer)

    @_blocking
    def recv_partial(self, tensor: Tensor, peer: int, count: int, position: int) -> Task:
        check_arguments("recv", tensor)
        part = _part(tensor, count, position)
        return self.collectives.recv(part, peer, functools.partial(_write, part))

    @_blocking
    def barrier(self) -> Task:
        return self.collectives.barrier()

    reduce_scatter_tensor, scatter_tensor, all_to_all_tensor = reduce_scatter, scatter, all_to_all

    def all_gather_on_calc_stream(self, out: Tensors, tensor: Tensor) -> Task:
        return self.all_gather_into_tensor(out, tensor)

    # The older spellings, which never block and take the input first.
    def allreduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Task:
        return self.all_reduce(tensor, op, False)

    def alltoall(self, tensor: Tensor, out: Tensor) -> Task:
        return self.all_to_all(out, tensor, False)

    def alltoall_single(self, tensor: Tensor, out: Tensor, sizes: list[int], out_sizes: list[int]) -> Task:
        return self.all_to_all_single(out, tensor, out_sizes, sizes, False)

    def _start_coalescing(self) -> None:
        self._coalescing.enter_context(self._transport.batch())

    def _end_coalescing(self, tasks: object = None) -> None:
        self._coalescing.close()

    def __getattr__(self, name: str) -> Any:
        # A CPU has one stream, so the call on the compute stream is the blocking call.
        if name.endswith("_on_calc_stream"):
            return getattr(self, name.removesuffix("_on_calc_stream"))
        raise MissingCollective(f"process group method {name}")

    def _pieces(self, tensors: Tensors, sizes: Sequence[int] = ()) -> list[Array]:
        if isinstance(tensors, Sequence):
            return [memory(tensor) for tensor in tensors]
        return np.split(memory(tensors), np.cumsum(sizes)[:-1] if sizes else self._size)

    def _joined_into(self, out: Tensors) -> Sink:
        if isinstance(out, Sequence):
            return _each_into(self._pieces(out))
        target = memory(out)
        return lambda parts: _write(target, np.stack(parts))


def _part(tensor: Tensor, count: int, position: int) -> Array:
    return np.split(memory(tensor).reshape(-1), count)[position]
