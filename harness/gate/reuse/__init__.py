"""Reusing a case's result and coverage while nothing that it depended on has changed."""
