"""Converts a scan from any sensor to the convention that a model expects, and checks it."""
