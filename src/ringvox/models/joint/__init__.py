"""One network for both tasks: RAPiD-Seg labels the points, and PVP builds on its results."""
