"""Loading, saving and resuming PaddleNLP's Llama, across layouts and checkpoint formats."""
