"""The CPU transport, its collectives and its deadlock detection, in NumPy."""
