"""The CPU backend: what Paddle's CPU build lacks to train on several ranks."""
