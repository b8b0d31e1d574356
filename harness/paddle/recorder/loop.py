"""Records a training run under single-card names: loss, gradients, their norm and updated weights.

The job creates a recorder with `watch`, which patches its optimisers for the rest of the process. The patches
hand over each gradient as it is applied, and `Recorder.step` writes them to the trace.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import paddle
from paddle.distributed.auto_parallel.static.engine import Engine

from harness.errors import HarnessError
from harness.paddle.model import products
from harness.paddle.model.naming import unwrapped
from harness.paddle.model.partitioning import Weight, local, mesh_region, place_weights, whole_value
from harness.paddle.model.topology import locate
from harness.paddle.recorder import eager_taps, static_taps
from harness.paddle.recorder.dropout import DropoutTaps
from harness.paddle.recorder.flat import FlatTensors
from harness.paddle.recorder.fused_weights import FusedWeights
from harness.paddle.recorder.layer_taps import LayerTaps
from harness.paddle.recorder.observer import LayoutObserver
from harness.paddle.recorder.scaling import ScalerTaps
from harness.paddle.recorder.start import StartingWeights
from harness.paddle.recorder.state import UntrainedState
from harness.paddle.recorder.updates import UpdateSizes
from harness.patching import PatchError, around
from harness.rank import Rank
from harness.recording.regions import Region
from harness.recording.seeding import shared_gradient
from harness.trace.half_names import MASTER


def watch(rank: Rank, model: Any, optimizer: Any, *more_optimizers: Any) -> Recorder:
    """Record a model's training. Call it before ``to_static``, and `Recorder.step` after each update."""
    return Recorder(rank, model, optimizer, *more_optimizers)


class Recorder:
    """Gathers what the optimiser consumes during a step, and writes the step's records at its end.

    In a parity check the optimiser is then handed the baseline's gradient. Rounding errors cannot compound
    that way, so each step and each update is judged on its own.
    """

    def __init__(self, rank: Rank, model: Any, *optimizers: Any) -> None:
        locate(rank)
        self.steps = 0
        #: While it is set, what the optimiser does is not training.
        self.paused = False
        #: The collectives in this rank's compiled program, by op name. Empty in an eager run.
        self.collectives: Counter[str] = Counter()
        self._rank = rank
        self._weights = {weight.parameter.name: weight for weight in place_weights(model)}
        self._gradients: dict[str, tuple[Region, Any]] = {}
        self._norms: list[Any] = []
        self._engine: Any = None
        self._optimizers = optimizers
        self._fused = FusedWeights(None)
        self._compiled_masters: dict[str, str] = {}
        self._model = unwrapped(model)
        self._layers = LayerTaps(rank, self._model) if rank.probe.layers else None
        self._observer = LayoutObserver(rank, self._model)
        self._state = UntrainedState(rank, self._model)
        self._updates = UpdateSizes(rank)
        self._start = StartingWeights(rank, model)
        rank.declare("layer_probes", True)
        DropoutTaps(rank, self._model, lambda: self.steps)
        self._clips = any(map(eager_taps.clips_by_global_norm, optimizers))
        self._flat = FlatTensors(weight.parameter for weight in self._weights.values())
        #: The weights, each with its step, that are recorded once sharding has gathered them.
        self._ungathered: list[tuple[Weight, int]] = []
        eager_taps.install(optimizers, self._flat, self._take_gradient, self._take_norm)
        self._scaler = ScalerTaps(rank, optimizers)
        products.observe()

        @around(Engine, "_parallel_pir")
        def compile_with_taps(compile_program: Any, engine: Any, mode: str) -> None:
            compile_program(engine, mode)
            if mode == "train":
                self._engine = engine
                self._fused = FusedWeights(engine.fused_ffn_qkv)
                weights = static_taps.compiled_weights(engine, model, self._fused.holder)
                self._weights = {weight.parameter.name: weight for weight in weights}
                self._compiled_masters = static_taps.master_names(engine)
                self._scaler.tap_compiled(engine)
                take_gradient = self._fused.by_part(self._take_gradient)
                self.collectives = static_taps.install(engine, take_gradient, self._take_norm)
                if self._layers:
                    self._layers.tap_compiled(engine)

    @property
    def split_weights(self) -> list[str]:
        """The weights of which this rank really holds only a part."""
        return [w.name for w in self._weights.values() if tuple(self._value(w).shape) != w.region.shape]

    def held(self) -> list[tuple[Weight, Any]]:
        """Each weight of this rank, with the part of it that the rank holds now."""
        return [(weight, self._value(weight)) for weight in self._weights.values()]

    def step(self, loss: Any) -> None:
        """End a step. `loss` is this rank's, or None on a pipeline stage that does not compute it."""
        if loss is not None and _is_held(loss):
            self._record_loss(loss)
            self._observer.see_loss(loss)
        elif self._rank.layout.pp == 1:
            raise HarnessError(
                "the recorder's step() got no loss, so none would be compared; "
                "only a pipeline stage that does not compute it may pass None"
            )
        self.end_step()

    def end_step(self) -> None:
        """End a step whose loss has been recorded by other means."""
        rank, step = self._rank, self.steps
        if rank.layout.pir and self._engine is None:
            raise HarnessError(
                f"{rank.layout} is a compiled layout, but the job did not train through to_static"
            )
        self._start.record(step)
        self._declare_precision()
        if not self._scaler.end_step(step):
            self._record_update()
        self._state.record(self._weights.values(), self._value, step)
        if self._layers:
            self._layers.record(step)
        self._gradients.clear()
        self._norms.clear()
        self.steps += 1

    def _record_update(self) -> None:
        rank, step = self._rank, self.steps
        # Among several ranks, one may own no trainable weight.
        if not self._gradients and rank.world_size == 1:
            raise HarnessError(
                f"the watched optimiser updated no weight in step {step}; call the recorder's step() once "
                "after each optimizer.step()"
            )
        # On a mesh, a pipeline computes the norm on one stage only.
        every_rank_clips = self._clips and (rank.layout.pp == 1 or not paddle.distributed.get_mesh())
        if every_rank_clips and self._gradients and not self._norms:
            raise PatchError(
                "the square root in the gradient clip", "was never called, so grad_norm is unknown"
            )
        trainable = [weight for weight in self._weights.values() if not weight.parameter.stop_gradient]
        self._observer.verify(
            {weight.name: weight.region for weight in self._weights.values()},
            {name: region for name, (region, _) in self._gradients.items()},
            self._engine,
        )
        for weight in reversed(trainable):
            if weight.name in self._gradients:
                self._record(f"grad {weight.name}", *self._gradients[weight.name])
        for number, norm in enumerate(self._norms):
            rank.record(f"grad_norm {number}" if number else "grad_norm", norm.reshape([]), step=step)
        for weight in trainable:
            if master := weight.name in self._gradients and self._master(weight):
                self._record(f"weight {weight.name}{MASTER}", *master)
            self._record_weight(weight)
            if weight.name in self._gradients:
                self._updates.after(weight.name, self._updated_value(weight))
        self._updates.declare()

    def _record_weight(self, weight: Weight) -> None:
        """Where a step ends with a weight still in parts, a rank records the part that it updated."""
        late = any(map(eager_taps.gathers_late, self._optimizers))
        if (value := self._value(weight))._is_initialized() and not late:
            self._record(f"weight {weight.name}", weight.region, value)
        elif weight.name in self._gradients:
            region, _ = self._gradients[weight.name]
            self._record(f"weight {weight.name}", region, self._flat.updated_part(weight.parameter))
        elif late:
            self._ungathered.append((weight, self.steps))

    def _record_gathered(self) -> None:
        while self._ungathered:
            weight, step = self._ungathered.pop()
            weight.region.record(self._rank, f"weight {weight.name}", self._value(weight), step)

    def _declare_precision(self) -> None:
        held = {weight.parameter.dtype.name.lower() for weight in self._weights.values()}
        self._rank.declare("computed_in", sorted(products.dtypes or held))

    def _record(self, name: str, region: Region, value: Any) -> None:
        region.record(self._rank, name, value, self.steps)

    def _record_loss(self, loss: Any) -> None:
        over: dict[str, Any] = {"mean_over": ("dp", "sharding")}
        if self._engine is not None:
            # One value for each micro-batch.
            loss, over = np.mean(loss), static_taps.loss_reduction(self._engine)
        elif isinstance(loss, paddle.Tensor):
            loss, over = (whole_value(loss), {}) if loss.is_dist() else (loss, over)
            loss = loss.reshape([]) if loss.size == 1 else loss
        self._rank.record("loss", loss, step=self.steps, **over)

    def _value(self, weight: Weight) -> Any:
        if self._engine is None:
            return local(weight.parameter)
        name = weight.parameter.name
        return self._fused.part(name, _in_scope(self._fused.holder(name)))

    def _master(self, weight: Weight) -> tuple[Region, Any] | None:
        """The part of a master weight that this rank has just been given the gradient of."""
        name, (region, _) = weight.parameter.name, self._gradients[weight.name]
        if self._engine is not None:
            stored = self._compiled_masters.get(self._fused.holder(name))
            return (region, self._fused.part(name, _in_scope(stored))) if stored else None
        segment = self._flat.segments.get(name)
        if (
            master := eager_taps.master_weight(self._optimizers, segment.holder if segment else name)
        ) is None:
            return None
        if master.is_dist():
            return mesh_region(master), local(master)
        return region, segment.of(master) if segment else master

    def _updated_value(self, weight: Weight) -> Any:
        master = self._master(weight)
        if master or weight.parameter.name not in self._flat.segments:
            return master[1] if master else self._value(weight)
        return self._flat.updated_part(weight.parameter)

    def _take_norm(self, norm: Any) -> None:
        if _is_held(norm) and not self.paused:
            self._norms.append(whole_value(norm).clone())

    def _take_gradient(self, parameter_name: str, gradient: Any, region: Region | slice | None) -> Any:
        """Keep a local gradient, and return the one to apply in its place, or None to apply it."""
        if self.paused:
            return None
        self._start.record(self.steps)
        self._record_gathered()
        weight = self._weights.get(parameter_name)
        if weight is None:
            raise HarnessError(
                f"the optimiser updates {parameter_name}, which is no parameter of the watched model; "
                "watch the layer that holds all the weights"
            )
        if weight.name in self._gradients:
            raise HarnessError(
                f"{weight.name} was updated twice; call the recorder's step() after each update"
            )
        region = weight.region.run(region) if isinstance(region, slice) else region or weight.region
        if list(gradient.shape) != region.local_shape:
            raise HarnessError(
                f"the optimiser updates a flat shard of {weight.name}, which the recorder cannot place; "
                "record it yourself with index= and flat="
            )
        self._gradients[weight.name] = (region, gradient.clone())
        self._updates.before(weight.name, self._updated_value(weight))
        followed = shared_gradient(self._rank, weight.name, self.steps, region.shape)
        if followed is None:
            return None
        return paddle.to_tensor(np.asarray(region.of(followed), order="C")).astype(gradient.dtype)


def _is_held(value: Any) -> bool:
    """On a mesh, a rank has an empty tensor for each value that another stage computes."""
    return not (isinstance(value, paddle.Tensor) and value.is_dist()) or value._is_initialized()


def _in_scope(name: str) -> Any:
    return paddle.Tensor(paddle.static.global_scope().find_var(name).get_tensor())
