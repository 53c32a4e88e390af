"""Watches the wrapped module: its parameters, its outputs and the optimizers that step it."""
