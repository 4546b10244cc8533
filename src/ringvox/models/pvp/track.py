"""Where a voxel lies relative to the vehicle's line of travel, which the sweeps give.

Labels gather the scans of a whole drive, so they are densest on the road that the vehicle is about
to cover. Only motion between the input's own sweeps is used, never a pose in the world.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.structures import Scan

_SECONDS = 0.5  # the line of travel is taken over about this long
_LEAST_TRAVEL = 0.5  # metres; with less, the line is mostly noise
_STRETCH, _STRETCHES = 4.0, 13  # the road's height is taken every 4 m, 13 times each way
_HALF_LANE = 2.5
_GREATEST_RISE = 2.0


class Track:
    CHANNELS = 10

    def __init__(self, scan: Scan) -> None:
        self.xyz = scan.xyz
        self.sensor, self.heading = scan.xyz.new_zeros(3), scan.xyz.new_zeros(3)
        if scan.origin is not None and len(scan):
            ends = torch.stack([scan.lag.argmin(), (scan.lag - _SECONDS).abs().argmin()])
            self.sensor, earlier = scan.origin[ends]
            travel = self.sensor - earlier
            length = travel[:2].norm()
            self.heading = travel / length.clamp(min=_LEAST_TRAVEL) * (length >= _LEAST_TRAVEL)

    def describe(self, xyz: Tensor) -> Tensor:
        """(Q, 10) for (Q, 3) positions: how far along, beside and above the line they are."""
        along, beside, above = self._relative(xyz)
        # Waves, so that a small MLP can tell one layer from the next.
        phases = above * math.tau / constant((1, 2, 4), above)[:, None]
        coarse = [along / 25, (along / 5).tanh(), (-beside / 8).exp() * 2, above / 2 + 1]
        return torch.vstack([*coarse, phases.sin(), phases.cos()]).T

    def rise(self, xyz: Tensor) -> Tensor:
        """(Q,) metres by which the scanned road has left the line, abreast of (Q, 3) positions.

        nuScenes' poses have no height. The scans that the vehicle takes from there, and the labels
        made of them, therefore lie lower by this much than the same things seen from here.
        """
        stretch = (self._relative(xyz)[0] / _STRETCH + _STRETCHES).clamp(0, 2 * _STRETCHES)
        before, after = (
            self._profile.take(stretch.long()),
            self._profile.take(stretch.ceil().long()),
        )
        return before.lerp(after, stretch.frac())

    def _relative(self, xyz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (x, y, z), (forward_x, forward_y, climb) = (xyz - self.sensor).unbind(1), self.heading
        along = x * forward_x + y * forward_y
        return along, (x * forward_y - y * forward_x).abs(), z - along * climb

    @cached_property
    def _profile(self) -> Tensor:
        """The lowest return on each stretch of the lane, over that of the vehicle's own."""
        along, beside, above = self._relative(self.xyz)
        stretch = (along / _STRETCH).round().long().clamp(-_STRETCHES, _STRETCHES) + _STRETCHES
        lowest = above.new_full((2 * _STRETCHES + 1,), torch.inf)
        lowest.scatter_reduce_(
            0, stretch, above.masked_fill(beside > _HALF_LANE, torch.inf), "amin"
        )
        # A stretch without a return takes the nearest that has one.
        order = torch.arange(len(lowest), device=lowest.device)
        lowest = lowest[((order[:, None] - order).abs() + 1000 * lowest.isinf()).argmin(1)]
        return (lowest - lowest[_STRETCHES]).nan_to_num(0).clamp(-_GREATEST_RISE, _GREATEST_RISE)
