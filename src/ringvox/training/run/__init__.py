"""A run's life: its directory, checkpoints, guard, reports and W&B."""
