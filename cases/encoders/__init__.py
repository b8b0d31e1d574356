"""Models whose only parallel code is fleet's recompute."""
