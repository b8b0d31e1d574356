"""Tolerances, the verdict and its diagnosis, in NumPy."""
