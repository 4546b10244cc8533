"""Re-exports, until their users import from the new places."""

from ringvox.drives.range_image import Points
from ringvox.drives.range_image import RangeImage as View

__all__ = ["Points", "View"]
