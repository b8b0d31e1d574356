"""Writing and reading traces, and putting the ranks' pieces together."""
