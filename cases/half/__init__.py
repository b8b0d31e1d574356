"""What only half precision has: master weights, master gradients and a loss scaler."""
