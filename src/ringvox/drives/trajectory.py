"""Re-exports, until their users import from the new places."""

from ringvox.drives.tf import FrameTree, tum_row
from ringvox.drives.tf import travel_in_body_frame as travel_of

__all__ = ["FrameTree", "travel_of", "tum_row"]
