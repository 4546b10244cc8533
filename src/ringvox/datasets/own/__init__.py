"""Readers of a user's data: a folder of labelled scans, and the output of `ringvox densify`."""
