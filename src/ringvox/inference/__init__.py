"""Labelling scans with a checkpoint, without a Trainer or W&B."""
