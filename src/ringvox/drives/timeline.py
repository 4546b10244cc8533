"""Re-exports, until their users import from the new places."""

from ringvox.drives.sweeps import MAX_SCAN_INTERVAL as LONGEST_INTERVAL
from ringvox.drives.sweeps import PoseStamper as Timeline
from ringvox.drives.sweeps import StampedPose
from ringvox.drives.sweeps import SweepBuffer as Sweeps

__all__ = ["LONGEST_INTERVAL", "StampedPose", "Sweeps", "Timeline"]
