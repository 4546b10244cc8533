"""Moved to `ringvox.io.voxels`."""

from ringvox.io.voxels import Axes, occupancy_bytes, read_occupancy, write_occupancy

__all__ = ["Axes", "occupancy_bytes", "read_occupancy", "write_occupancy"]
