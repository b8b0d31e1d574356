"""The ways in which sharding cuts, fuses and gathers weights."""
