"""Re-exports."""

from ringvox.inference.show import RecordingScenes as Showing
from ringvox.inference.show import first_recording

__all__ = ["Showing", "first_recording"]
