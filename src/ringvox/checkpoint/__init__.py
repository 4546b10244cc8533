"""Reads, upgrades and imports checkpoints, each of which is a `ModelSpec` and its weights."""
