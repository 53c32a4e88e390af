"""What `gradplan run` and `gradplan exec` do in the processes that they start."""
