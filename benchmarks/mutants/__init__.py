"""Mechanical edits of PaddleNLP's parallel statements, drawn at random and run through the built-in cases."""
