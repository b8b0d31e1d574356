"""The two halves of a run that is saved midway and resumed, as a Trainer runs them.

The first half ends once its checkpoint is written, and the second starts from it in new processes. Each
records the state at that point under the same names, so that a failure can say what was lost.
"""

import re
from typing import Any

import numpy as np

from harness import changes
from harness.errors import HarnessError
from harness.paddle.model.partitioning import local
from harness.paddle.recorder.eager_taps import innermost
from harness.paddle.stages.saving import Held
from harness.rank import Rank

#: What follows a parameter's name in the names of its optimiser state, and what the failure calls that.
_STATE = re.compile(r"(?:_fp32_master_\d+)?_(moment\d?|velocity|beta\d_pow_acc)_\d+")


def is_midway(trainer: Any, first_step: int) -> bool:
    state = trainer.state
    if state.max_steps - first_step < 2:
        raise HarnessError("resume_under needs a job of two steps or more, to save between them")
    return bool(state.global_step == (first_step + state.max_steps) // 2)


def save_elsewhere(rank: Rank, trainer: Any) -> None:
    """Send the next checkpoint to a folder that outlives the job."""
    changes.note(
        "override", f"the run saves after step {trainer.state.global_step - 1}, and is resumed from there"
    )
    arguments = trainer.args
    arguments.output_dir = arguments.output_signal_dir = str(rank.probe.save_to)
    # An earlier checkpoint that was the best ends with the job's scratch folder.
    trainer.state.best_metric = trainer.state.best_model_checkpoint = None


def finish_saving(trainer: Any) -> None:
    """Wait for a checkpoint that is written in the background, as a Trainer does when it has trained."""
    if handler := getattr(trainer, "unified_checkpoint_handler", None):
        handler.unlink_shared_memory()


def record_state(rank: Rank, trainer: Any, held: Held) -> None:
    """All that the next update depends on. In a compiled run, only that update shows what was restored."""
    if rank.layout.pir:
        return
    optimizer, step = innermost(trainer.optimizer), trainer.state.global_step
    rank.record("restored learning rate", np.float64(optimizer.get_lr()), step=step)
    if getattr(trainer, "do_grad_scaling", False):
        for key in ("scale", "incr_count", "decr_count"):
            value = np.asarray(trainer.scaler.state_dict()[key], np.float64).reshape(())
            rank.record(f"restored loss scaler's {key}", value, step=step)
    # A state that was just loaded waits in the holder until the first update.
    state = {var.name: var for kind in optimizer._accumulators.values() for var in kind.values()}
    state |= getattr(optimizer, "_accumulators_holder", {})
    for weight, value in held:
        weight.region.record(rank, f"restored {weight.name}", value, step)
        prefix = weight.parameter.name
        own = {
            found[1]: state[key]
            for key in state
            if key.startswith(prefix) and (found := _STATE.fullmatch(key.removeprefix(prefix)))
        }
        if (master := optimizer._master_weights.get(prefix)) is not None:
            own["master weight"] = master
        for kind, tensor in own.items():
            name, tensor = (
                f"restored {kind} of {weight.name}",
                local(tensor) if hasattr(tensor, "is_dist") else tensor,
            )
            if "pow" in kind:
                rank.record(name, tensor, step=step)
            elif list(tensor.shape) == weight.region.local_shape:
                weight.region.record(rank, name, tensor, step)
            else:
                rank.declare("flat_optimizer_state", True)
