from ringvox.training.data import has_sweeps

__all__ = ["has_sweeps"]
