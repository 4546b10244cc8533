"""Pictures of labels in the benchmark's colours, and charts of scores."""
