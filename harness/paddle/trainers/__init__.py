"""Running and recording Trainers, and the scripts that use them."""
