"""PaddleNLP's SFT and embedding trainers, and the initialisation of LoRA from gradients."""
