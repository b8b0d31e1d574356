"""Auto-parallel on CPU ranks: compiled collectives become Python ops, and eager resharding avoids a gap."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.auto_parallel.placement_type import to_dim_map
from paddle.distributed.auto_parallel.static import engine, process_group

from harness.collectives import world
from harness.collectives.operations import REDUCE_OPS, Array, Collectives, Sink
from harness.collectives.transport import Task
from harness.paddle.compiled import programs
from harness.paddle.cpu.half import compiled, first_use
from harness.paddle.cpu.process_group import MissingCollective, Tensor, memory
from harness.patching import around, replace

Attributes = dict[str, Any]

_queued_sends: defaultdict[str, list[Task]] = defaultdict(list)


def _joined(sink: Sink) -> Sink:
    return lambda parts: sink(np.concatenate([np.atleast_1d(part) for part in parts]))


def _op(attributes: Attributes) -> str:
    return REDUCE_OPS[attributes.get("reduce_type", 0)]


_LOWERINGS: dict[str, Callable[[Collectives, Array, Attributes, Sink], Task]] = {
    "all_reduce": lambda group, x, attrs, sink: group.all_reduce(x, _op(attrs), sink),
    "mp_allreduce_sum": lambda group, x, attrs, sink: group.all_reduce(x, "sum", sink),
    "reduce": lambda group, x, attrs, sink: group.reduce(x, attrs["root_id"], _op(attrs), sink),
    "reduce_scatter": lambda group, x, attrs, sink: group.reduce_scatter(x, "sum", sink),
    "all_gather": lambda group, x, attrs, sink: group.all_gather(x, _joined(sink)),
    "all_to_all": lambda group, x, attrs, sink: group.all_to_all(
        np.split(x, len(group.ranks)), _joined(sink)
    ),
    "broadcast": lambda group, x, attrs, sink: group.broadcast(x, attrs["root"], sink),
    "send_v2": lambda group, x, attrs, sink: group.send(x, attrs["peer"]),
    "recv_v2": lambda group, x, attrs, sink: group.recv(None, attrs["peer"], sink),
}


def install() -> None:
    # The static executor's gloo contexts run every op on one group, whatever its ring id says.
    @around(engine.Engine, "_init_comm")
    def init_comm(original: Any, self: Any) -> None:
        for mode in self._pir_dense_main_progs:
            for program in programs.final_programs(self, mode):
                if first_use.is_on():
                    compiled.lower(program)
                lower(program)

    # The engine's barrier goes through a kernel that needs a C++ group.
    replace(paddle._legacy_C_ops, "barrier", lambda *_: dist.barrier())

    # Resharding a parameter that lives on another pipeline stage, or moves to one, segfaults.
    @around(core, "reshard")
    def reshard_if_here(reshard: Any, tensor: Tensor, attribute: Any) -> Tensor:
        if set(tensor.process_mesh.process_ids).isdisjoint(attribute.process_mesh.process_ids):
            with paddle.base.dygraph.guard():
                return _moved(tensor, attribute)
        return reshard(tensor, attribute) if tensor._is_initialized() else tensor

    # Eager resharding is C++ on gloo, which has no reduce-scatter. Go from partial to split by way of whole.
    def reshard_in_two(reshard: Any, tensor: Tensor, mesh: Any, placements: Any) -> Tensor:
        if not paddle.in_dynamic_mode():
            return reshard(tensor, mesh, placements)
        whole = functools.partial(_summed, reshard)
        out = reshard(whole(tensor) if any(p.is_shard() for p in placements) else tensor, mesh, placements)
        if not out.stop_gradient:
            out.register_hook(whole)
        return out

    for module in (dist, dist.auto_parallel.api):
        around(module, "reshard")(reshard_in_two)


def _moved(tensor: Tensor, attribute: Any) -> Tensor:
    """Each rank hands its region to the rank at the same place in the other mesh, as virtual stages need."""
    old, new = tensor.process_mesh, attribute.process_mesh
    if old.shape != new.shape or to_dim_map(tensor.placements, tensor.ndim)[0] != attribute.dims_mapping:
        raise MissingCollective("reshard that both moves a tensor to other ranks and cuts it anew")
    rank = dist.get_rank()
    pieces: list[Array] = []
    for ranks in zip(old.process_ids, new.process_ids, strict=True):
        if rank in ranks:
            pair = Collectives(world.transport(), ranks, ("moved", ranks), f"the move of {tensor.name}")
            (pair.send(memory(tensor), 1) if rank == ranks[0] else pair.recv(None, 0, pieces.append)).wait()
    mesh = dist.ProcessMesh(np.reshape(new.process_ids, new.shape), new.dim_names)
    return (
        dtensor_from_local(paddle.to_tensor(pieces[0]), mesh, tensor.placements)
        if pieces
        else paddle.Tensor()
    )


def _summed(reshard: Any, tensor: Tensor) -> Tensor:
    if not (tensor.is_dist() and any(p.is_partial() for p in tensor.placements)):
        return tensor
    return reshard(
        tensor, tensor.process_mesh, [dist.Replicate() if p.is_partial() else p for p in tensor.placements]
    )


def lower(program: Any) -> None:
    """Swap each collective in a program for a Python op on the transport, to be run in program order."""
    paddle.set_flags({"FLAGS_new_executor_sequential_run": True, "FLAGS_new_executor_serial_run": True})
    with paddle.static.program_guard(program):
        for op in programs.operations(program.global_block()):
            # Events order CUDA streams. Here ops run in program order.
            if op.has_attr("events_to_wait"):
                op.set_str_array_attr("events_to_wait", [])
            if op.has_attr("ring_id"):
                _lower_collective(op)


def _lower_collective(op: Any) -> None:
    name, attributes = programs.op_name(op), op.attrs()
    if name not in _LOWERINGS:
        raise MissingCollective(f"lowering for the compiled op {op.name()}")
    # Ring ids are numbered by each rank for itself, so only the members identify a group.
    ranks = tuple(process_group.get_process_group(attributes["ring_id"]).ranks)
    group = Collectives(world.transport(), ranks, ("compiled", ranks), _origin(op))
    stream = attributes.get("execution_stream", "auto")
    # A send on a stream of its own holds up only the later calls on that stream.
    blocking = name != "send_v2" or stream in ("auto", "DefaultStream")
    queued = _queued_sends[stream]

    def run(tensor: Tensor) -> Tensor:
        while blocking and queued:
            queued.pop(0).wait()
        results: list[Array] = []
        task = _LOWERINGS[name](group, memory(tensor), attributes, results.append)
        if blocking:
            task.wait()
        else:
            queued.append(task)
        return paddle.to_tensor(results[0]) if results else tensor.clone()

    paddle.pir.set_insertion_point(op)
    source = op.operand_source(0) if op.num_operands() else paddle.zeros([1])
    result = programs.python_op(run, source, op.result(0) if op.num_results() else source)
    if op.name().endswith("_"):
        result = paddle._C_ops.assign_out_(result, source)
    if op.num_results() and not op.result(0).use_empty():
        op.result(0).replace_all_uses_with(result)
    else:
        programs.keep(result)
    op.erase()


def _origin(op: Any) -> str:
    return f"the compiled op {op.name()}, op {op.get_parent_block().ops.index(op)} of its program"
