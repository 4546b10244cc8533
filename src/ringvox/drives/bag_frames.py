"""Re-exports, until their users import from the new places."""

from ringvox.drives.tf import BagFrames

__all__ = ["BagFrames"]
