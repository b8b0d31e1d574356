"""Taps in a compiled PIR program: the gradient that each update op applies, and the norm before clipping."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.base import core

from harness.paddle.compiled import programs
from harness.paddle.model.naming import parameter_names, unwrapped
from harness.paddle.model.partitioning import Weight, mesh_region, place_weights
from harness.paddle.recorder.eager_taps import GradientTap, NormTap
from harness.recording.regions import Region


def install(engine: Any, take_gradient: GradientTap, take_norm: NormTap) -> Counter[str]:
    """Add the taps to the training programs, and count the collectives in them."""
    collectives: Counter[str] = Counter()
    shards = _updated_shards(engine)
    for program in programs.final_programs(engine, "train"):
        with paddle.static.program_guard(program):
            for op in programs.operations(program.global_block()):
                if op.has_attr("ring_id"):
                    collectives[programs.op_name(op)] += 1
                elif _is_update(op):
                    _tap_update(op, take_gradient, shards)
                elif _is_clipping_norm(op):
                    observe(op.result(0), take_norm)
    return collectives


def compiled_weights(engine: Any, model: Any, holder: Callable[[str], str]) -> list[Weight]:
    """The weights that this rank holds in the compiled program. Virtual stages move layers between ranks."""
    placed = {weight.name: weight for weight in place_weights(model)}
    weights = []
    for name, parameter in parameter_names(unwrapped(model)).items():
        mesh, _ = engine.program_helper._all_params_dist_attr.get(holder(parameter.name), (None, None))
        if mesh is not None and paddle.distributed.get_rank() not in mesh.process_ids:
            continue
        if mesh is None or not parameter.is_dist():
            weights += [placed[name]] if name in placed else []
        else:
            weights.append(Weight(name, parameter, mesh_region(parameter, mesh)))
    return weights


def observe(value: Any, look: Callable[[Any], None]) -> None:
    """Show a value's tensor to a function each time that the program computes it."""
    paddle.pir.set_insertion_point_after(value.get_defining_op())
    _observe_here(value, look)


def observe_input(op: Any, name: str, look: Callable[[Any], None]) -> None:
    """Show an input to a function just before the op runs, which may overwrite it."""
    paddle.pir.set_insertion_point(op)
    _observe_here(op.operand_source(op.get_input_names().index(name)), look)


def _observe_here(value: Any, look: Callable[[Any], None]) -> None:
    def run(tensor: Any) -> Any:
        look(tensor)
        return tensor.clone()

    programs.keep(programs.python_op(run, value, value))


def master_names(engine: Any) -> dict[str, str]:
    """For each 16-bit parameter that has a master weight, that one's name in the executor's scope."""
    names = {}
    for program in programs.final_programs(engine, "train"):
        for op in filter(_is_update, programs.operations(program.global_block())):
            master = dict(zip(op.get_input_names(), op.operands_source(), strict=False)).get("master_param")
            if master is not None and master.initialized():
                names[_parameter_name(op)] = master.name
    return names


def loss_reduction(engine: Any) -> dict[str, Any]:
    """How the ranks' fetched losses make up the whole, as keywords for `Rank.record`."""
    loss = engine._pir_dist_main_progs["train"].get_output_value_by_name(engine._loss_names[0])
    attribute = loss.dist_attr()
    over: dict[str, Any] = {"sum_over": (), "mean_over": ()}
    for axis, reduction in attribute.partial_status.items():
        tensor_parallel = attribute.process_mesh.dim_names[axis] in ("mp", "tp")
        keyword = "mean_over" if reduction == core.ReduceType.kRedAvg else "sum_over"
        over[keyword] += ("tp",) if tensor_parallel else ("dp", "sharding")
    return over


def _is_update(op: Any) -> bool:
    return bool(op.name().startswith("pd_op.") and op.get_input_names()[:1] == ["param"])


def _parameter_name(update: Any) -> str:
    """Under sharding, an update op is given a slice of the parameter."""
    value = update.operand_source(0)
    while not value.has_name:
        value = value.get_defining_op().operand_source(0)
    return str(value.name)


def _updated_shards(engine: Any) -> dict[str, Region]:
    """For each parameter of which this rank updates only a slice, that slice's region."""
    updates = filter(_is_update, programs.operations(engine._pir_dist_main_progs["train"].global_block()))
    sliced = (op for op in updates if not op.operand_source(0).has_name)
    return {_parameter_name(op): mesh_region(op.operand_source(0)) for op in sliced}


def _tap_update(op: Any, take_gradient: GradientTap, shards: Mapping[str, Region]) -> None:
    def run(name: str, gradient: Any) -> Any:
        followed = take_gradient(name, gradient, shards.get(name))
        return gradient.clone() if followed is None else followed

    operand = op.operand(op.get_input_names().index("grad"))
    paddle.pir.set_insertion_point(op)
    tap = functools.partial(run, _parameter_name(op))
    operand.set_source(programs.python_op(tap, operand.source(), operand.source()))


def _is_clipping_norm(op: Any) -> bool:
    if programs.op_name(op) != "sqrt" or not op.has_attr("op_role"):
        return False
    users = {programs.op_name(user) for user in op.result(0).all_used_ops()}
    return op.op_role == int(core.op_proto_and_checker_maker.OpRole.Optimize) and "maximum" in users
