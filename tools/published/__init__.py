"""Sets the planner's predictions beside figures that others have measured on GPUs."""
