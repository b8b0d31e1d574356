"""The CUDA kernels that stock configs turn on: flash attention, fused norms, RoPE and linear layers."""
