"""Setting a rank up for Paddle: its variables, its imports and its patches."""
