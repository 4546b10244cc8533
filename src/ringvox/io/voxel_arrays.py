"""Moved to `ringvox.io.voxels`."""

from ringvox.io.voxels import npz_bytes, read_grids

__all__ = ["npz_bytes", "read_grids"]
