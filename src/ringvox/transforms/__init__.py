"""Changes to frames: the built-in augmentation, and transforms that a recipe lists by class."""

from ringvox.transforms.augmentation import Augmentation
from ringvox.transforms.perturbations import DropBeams, RangeNoise, Rotate, Transform

__all__ = ["Augmentation", "DropBeams", "RangeNoise", "Rotate", "Transform"]
