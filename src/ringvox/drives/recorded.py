"""Re-exports, until their users import from the new places."""

from ringvox.drives.drive import DriveOptions, RecordedDrive
from ringvox.drives.drive import DriveScan as Step
from ringvox.drives.poses import ESTIMATE

__all__ = ["ESTIMATE", "DriveOptions", "RecordedDrive", "Step"]
