from ringvox.sparse.voxels import TrimmedVoxels  # SHIM

__all__ = ["TrimmedVoxels"]
