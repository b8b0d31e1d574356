"""A small twin of each case in PaddleNLP's auto-parallel CI, compared with one card."""
