"""Leaves each parameter's optimizer state to one rank, without the script noticing."""
