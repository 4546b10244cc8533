from ringvox.training.data import FolderData

__all__ = ["FolderData"]
