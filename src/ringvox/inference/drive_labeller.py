"""Re-exports."""

from ringvox.inference.live import DriveLabeller

__all__ = ["DriveLabeller"]
