"""Recording a training run, eager or compiled."""
