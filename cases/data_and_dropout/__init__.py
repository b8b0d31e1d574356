"""Initialisers, samplers, streams, evaluation and dropout under PaddleNLP's Trainer."""
