from ringvox.training.data import DriveData

__all__ = ["DriveData"]
