"""A transform of your own: `--data.transforms+=fog.Fog`, or `--data.train_transforms+=fog.Fog`."""

from dataclasses import replace

import torch
from numpy.random import Generator

from ringvox.structures import Frame
from ringvox.transforms import Transform


class Fog(Transform):
    """Loses returns at random, and more of the far ones: half of those at `half_range` metres."""

    def __init__(self, half_range: float = 30.0) -> None:
        self.half_range = half_range

    def __call__(self, frame: Frame, rng: Generator) -> Frame:
        survival = 0.5 ** (frame.scan.rays().norm(dim=1) / self.half_range)
        kept = torch.from_numpy(rng.random(len(frame.scan))) < survival
        return replace(frame, scan=frame.scan.select(kept))  # the labels go with their points
