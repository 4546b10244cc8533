"""Head features that place each voxel relative to the vehicle's line of travel.

Occupancy labels gather the scans of a whole drive, so they are densest on the road that the vehicle
is about to cover. Only the motion between the input's own sweeps is used, never a world pose.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.structures import Scan

_TRAVEL_TIME = 0.5  # seconds of motion that give the line's direction
_MIN_TRAVEL = 0.5  # metres; after less, the direction is mostly noise
_WAVELENGTHS = (1, 2, 4)  # metres, of the sinusoids that encode the height
_SEGMENT_LENGTH = 4.0  # metres of road that give one sample of its height
_SEGMENTS = 13  # ahead of the vehicle, and as many behind
_HALF_LANE = 2.5  # metres
_MAX_RISE = 2.0  # metres


class LineOfTravel:
    """The straight line through the sensor along its recent motion, in the scan's frame.

    The direction is zero if the scan has no sweeps or the vehicle has hardly moved.
    """

    CHANNELS = 4 + 2 * len(_WAVELENGTHS)

    def __init__(self, scan: Scan) -> None:
        self.xyz = scan.xyz
        self.sensor = scan.xyz.new_zeros(3)
        self.direction = scan.xyz.new_zeros(3)  # of unit length in x and y
        if scan.origin is not None and len(scan):
            ends = torch.stack([scan.lag.argmin(), (scan.lag - _TRAVEL_TIME).abs().argmin()])
            self.sensor, earlier = scan.origin[ends]
            travel = self.sensor - earlier
            length = travel[:2].norm()
            direction = travel / length.clamp(min=_MIN_TRAVEL)
            self.direction = direction.where(length >= _MIN_TRAVEL, 0)

    def features(self, xyz: Tensor) -> Tensor:
        """Encode how far (Q, 3) positions lie along, beside and above the line, as (Q, 10)."""
        along, beside, above = self._relative(xyz)
        near_unit = [along / 25, (along / 5).tanh(), (-beside / 8).exp() * 2, above / 2 + 1]
        # Sinusoids of the height let a small MLP tell one layer of voxels from the next.
        phases = above * math.tau / constant(_WAVELENGTHS, above)[:, None]
        return torch.vstack([*near_unit, phases.sin(), phases.cos()]).T

    def road_rise(self, xyz: Tensor) -> Tensor:
        """Return the (Q,) metres by which the road has risen off the line, abreast of (Q, 3) xyz.

        nuScenes' poses have no height. So the scans that the vehicle takes farther along the road,
        and the labels made of them, lie lower by this much than the same things seen from here.
        """
        along, _, _ = self._relative(xyz)
        segment = (along / _SEGMENT_LENGTH + _SEGMENTS).clamp(0, 2 * _SEGMENTS)
        before = self._road_profile.take(segment.long())
        after = self._road_profile.take(segment.ceil().long())
        return before.lerp(after, segment.frac())

    def _relative(self, xyz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (Q,) metres along, beside (unsigned) and above the line of (Q, 3) xyz."""
        x, y, z = (xyz - self.sensor).unbind(1)
        forward_x, forward_y, slope = self.direction
        along = x * forward_x + y * forward_y
        return along, (x * forward_y - y * forward_x).abs(), z - along * slope

    @cached_property
    def _road_profile(self) -> Tensor:
        """The height of the lane's lowest return in each segment, relative to the vehicle's own."""
        along, beside, above = self._relative(self.xyz)
        segment = (along / _SEGMENT_LENGTH).round().long().clamp(-_SEGMENTS, _SEGMENTS) + _SEGMENTS
        in_lane = above.masked_fill(beside > _HALF_LANE, torch.inf)
        lowest = above.new_full((2 * _SEGMENTS + 1,), torch.inf)
        lowest.scatter_reduce_(0, segment, in_lane, "amin")
        # A segment without a return takes the height of the nearest one that has a return.
        order = torch.arange(len(lowest), device=lowest.device)
        distances = (order[:, None] - order).abs().masked_fill(lowest.isinf(), len(lowest))
        lowest = lowest[distances.argmin(1)]
        return (lowest - lowest[_SEGMENTS]).nan_to_num(0).clamp(-_MAX_RISE, _MAX_RISE)
