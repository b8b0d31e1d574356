"""Judging the stages around training, from what the ranks observed."""
