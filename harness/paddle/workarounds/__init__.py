"""Ways past upstream bugs that leave the code under test running. `harness.upstream` lists them."""
