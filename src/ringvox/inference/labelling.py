"""Re-exports."""

from ringvox.inference.outputs.folder import FolderOutput as Copies

__all__ = ["Copies"]
