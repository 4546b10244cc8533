"""A checkpoint is a `ModelSpec` and weights, plus what resuming needs."""
