"""Head features that place each voxel relative to the vehicle's line of travel.

Occupancy labels gather the scans of a whole drive, so they are densest on the road that the vehicle
is about to cover. Only the motion between the input's own sweeps is used, never a world pose.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.structures import Batch

_TRAVEL_TIME = 0.5  # seconds of motion that give the line's direction
_MIN_TRAVEL = 0.5  # metres; after less, the direction is mostly noise
_WAVELENGTHS = (1, 2, 4)  # metres, of the sinusoids that encode the height
_SEGMENT_LENGTH = 4.0  # metres of road that give one sample of its height
_SEGMENTS = 13  # ahead of the vehicle, and as many behind
_SAMPLES = 2 * _SEGMENTS + 1
_HALF_LANE = 2.5  # metres
_MAX_RISE = 2.0  # metres


class LineOfTravel:
    """For each frame of a batch, the straight line through the sensor along its recent motion.

    The direction is zero if the scan has no sweeps or the vehicle has hardly moved. The methods
    take (Q,) frames of the batch, and (Q, 3) positions in metres in those.
    """

    CHANNELS = 4 + 2 * len(_WAVELENGTHS)

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        scan = batch.points
        self.sensor = scan.xyz.new_zeros(len(batch), 3)
        self.direction = scan.xyz.new_zeros(len(batch), 3)  # of unit length in x and y
        if scan.origin is not None and len(scan):
            in_frame = (
                torch.arange(len(batch), device=scan.lag.device)[:, None] == batch.frame_index
            )
            gaps = torch.stack([scan.lag, (scan.lag - _TRAVEL_TIME).abs()])
            ends = gaps[:, None].where(in_frame, torch.inf).argmin(2)
            self.sensor, earlier = scan.origin[ends] * in_frame.any(1, keepdim=True)
            travel = self.sensor - earlier
            length = travel[:, :2].norm(dim=1, keepdim=True)
            direction = travel / length.clamp(min=_MIN_TRAVEL)
            self.direction = direction.where(length >= _MIN_TRAVEL, 0)

    def features(self, frame: Tensor, xyz: Tensor) -> Tensor:
        """Encode how far (Q, 3) positions lie along, beside and above the line, as (Q, 10)."""
        along, beside, above = self._relative(frame, xyz)
        near_unit = [along / 25, (along / 5).tanh(), (-beside / 8).exp() * 2, above / 2 + 1]
        # Sinusoids of the height let a small MLP tell one layer of voxels from the next.
        phases = above * math.tau / constant(_WAVELENGTHS, above)[:, None]
        return torch.vstack([*near_unit, phases.sin(), phases.cos()]).T

    def road_rise(self, frame: Tensor, xyz: Tensor) -> Tensor:
        """Return the (Q,) metres by which the road has risen off the line, abreast of (Q, 3) xyz.

        nuScenes' poses have no height. So the scans that the vehicle takes farther along the road,
        and the labels made of them, lie lower by this much than the same things seen from here.
        """
        along, _, _ = self._relative(frame, xyz)
        segment = (along / _SEGMENT_LENGTH + _SEGMENTS).clamp(0, 2 * _SEGMENTS)
        before = self._road_profile.take(segment.long().add_(frame, alpha=_SAMPLES))
        after = self._road_profile.take(segment.ceil().long().add_(frame, alpha=_SAMPLES))
        return before.lerp(after, segment.frac())

    def _relative(self, frame: Tensor, xyz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (Q,) metres along, beside (unsigned) and above the line of (Q, 3) xyz."""
        sensor, direction = self.sensor, self.direction
        if len(self.batch) > 1:
            sensor, direction = sensor.index_select(0, frame), direction.index_select(0, frame)
        x, y, z = (xyz - sensor).unbind(1)
        forward_x, forward_y, slope = direction.unbind(1)
        along = x * forward_x + y * forward_y
        return along, (x * forward_y - y * forward_x).abs(), z - along * slope

    @cached_property
    def _road_profile(self) -> Tensor:
        """The (B, 27) height of the lane's lowest return by segment, from the vehicle's own."""
        frame, frames = self.batch.frame_index, len(self.batch)
        along, beside, above = self._relative(frame.clamp(max=frames - 1), self.batch.points.xyz)
        segment = (along / _SEGMENT_LENGTH).round().long().clamp(-_SEGMENTS, _SEGMENTS) + _SEGMENTS
        in_lane = above.masked_fill(beside > _HALF_LANE, torch.inf)
        lowest = above.new_full(((frames + 1) * _SAMPLES,), torch.inf)  # with a frame for padding
        lowest.scatter_reduce_(0, segment.add_(frame, alpha=_SAMPLES), in_lane, "amin")
        lowest = lowest.view(-1, _SAMPLES)[:frames]
        # A segment without a return takes the height of the nearest one that has a return.
        order = torch.arange(_SAMPLES, device=lowest.device)
        distances = (order[:, None] - order).abs().where(lowest.isfinite()[:, None], _SAMPLES)
        lowest = lowest.gather(1, distances.argmin(2))
        return (lowest - lowest[:, _SEGMENTS, None]).nan_to_num(0).clamp(-_MAX_RISE, _MAX_RISE)
