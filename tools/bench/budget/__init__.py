"""Races a memory budget against checkpoints that are set by hand, in one process."""
