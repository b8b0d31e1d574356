"""bfloat16 and float16 on CPU ranks: tensors hold 16 bits, and each op rounds a float32 result."""
