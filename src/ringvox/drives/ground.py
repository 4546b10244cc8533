"""Re-exports, until their users import from the new places."""

from ringvox.drives.mount import Vector, find_ground

__all__ = ["Vector", "find_ground"]
