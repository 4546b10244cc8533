"""Converts a scan from any sensor to the conventions that a model expects, and checks it."""
