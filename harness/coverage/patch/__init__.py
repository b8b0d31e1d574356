"""Judging a patch by Codecov's rules, offline."""
