"""A model under a layout: its topology, its weights' names, and how the weights are split and seeded."""
