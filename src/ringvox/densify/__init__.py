"""Occupancy labels from labelled scans and poses, in the benchmarks' layouts."""
