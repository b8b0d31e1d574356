"""The upstream bugs that PaddleNLP's own scripts meet with their own configs."""
