"""Re-export, until scripts/bench imports from the new place."""

from ringvox.drives.drive import RecordedDrive

__all__ = ["RecordedDrive"]
