"""The stages around training: loading, initialising, data, evaluation, saving and resuming."""
