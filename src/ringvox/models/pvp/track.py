"""Where a voxel lies relative to the vehicle's line of travel, which the sweeps give.

Labels gather the scans of a whole drive, so they are densest on the road that the vehicle is about
to cover. Only motion between the input's own sweeps is used, never a pose in the world.
"""

import math

import torch
from torch import Tensor

from ringvox.structures import Scan

_SECONDS = 0.5  # the line of travel is taken over about this long
_LEAST_TRAVEL = 0.5  # metres; with less, the line is mostly noise


class Track:
    CHANNELS = 10

    def __init__(self, scan: Scan) -> None:
        self.sensor, self.heading = scan.xyz.new_zeros(3), scan.xyz.new_zeros(3)
        if scan.origin is not None and len(scan):
            self.sensor = scan.origin[scan.lag.argmin()]
            travel = self.sensor - scan.origin[(scan.lag - _SECONDS).abs().argmin()]
            length = travel[:2].norm()
            self.heading = travel / length.clamp(min=_LEAST_TRAVEL) * (length >= _LEAST_TRAVEL)

    def describe(self, xyz: Tensor) -> Tensor:
        """(Q, 10) for (Q, 3) positions: how far along, beside and above the line they are."""
        (x, y, z), (forward_x, forward_y, climb) = (xyz - self.sensor).unbind(1), self.heading
        along, beside = x * forward_x + y * forward_y, (x * forward_y - y * forward_x).abs()
        above = z - along * climb
        # Waves, so that a small MLP can tell one layer from the next.
        phases = above[:, None] * math.tau / above.new_tensor([1.0, 2.0, 4.0])
        coarse = [along / 25, (along / 5).tanh(), (-beside / 8).exp() * 2, above / 2 + 1]
        return torch.column_stack([*coarse, phases.sin(), phases.cos()])
