"""The `gradplan` command."""
