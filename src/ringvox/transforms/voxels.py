from ringvox.transforms import move

__all__ = ["move"]
