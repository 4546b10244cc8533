from ringvox.models.rapid_seg.training import TRAINING_OPTIONS as FOR_TRAINING

__all__ = ["FOR_TRAINING"]
