"""The Trainer's parallel switches, recompute, accumulation, clipping, fused weights and LoRA, in pairs."""
