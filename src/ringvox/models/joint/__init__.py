"""One network for both tasks: RAPiD-Seg paints the points that PVP completes."""
