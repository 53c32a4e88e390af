"""Adapts a model and torch's checkpoints to the native memory budget."""
