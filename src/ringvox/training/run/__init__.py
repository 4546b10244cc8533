"""Everything around the Trainer in a command: options, directory, checkpoints, reports and W&B."""
