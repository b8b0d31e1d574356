"""The names under which a run in half precision records what a float32 run does not have."""

#: The loss scaler's scale in a step, and whether it skipped that step.
LOSS_SCALE, SKIPPED = "loss_scale", "step_skipped"
#: ``weight NAME (master)`` is the float32 copy that the optimiser keeps of the 16-bit ``weight NAME``.
MASTER = " (master)"
