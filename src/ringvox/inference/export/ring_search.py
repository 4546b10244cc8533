"""RAPiD's neighbour search for an ONNX file: among the points that are near in a ring's order."""

import torch
from torch import Tensor

from ringvox.devices import tally
from ringvox.geometry import azimuth
from ringvox.inference.export import operators
from ringvox.inference.export.chunks import in_chunks

WINDOW = 32  # points each way in azimuth, which hold the true neighbours of over 99% of points
_CHUNK = 8192  # points, whose distances fit a CPU's cache
_NOWHERE = 1e9  # metres; the place of a gap's filler


def nearest_in_ring(
    xyz: Tensor, reflectivity: Tensor, ring: Tensor, _frame: Tensor, k: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    """Approximate `neighbours.nearest_neighbours` for the rings of one scan.

    The rings are laid end to end in one line. Around each is a margin of `WINDOW` places, which
    repeats its other end if the ring is so long that no window then holds a point twice.
    """
    xyz = xyz.float()
    order = (ring * 8 + azimuth(xyz).double()).argsort()  # as 8 > 2 pi
    ring = ring.take(order)
    ring = (ring != torch.cat([ring[:1], ring])[:-1]).cumsum(0)
    rank = torch.arange(xyz.shape[0])
    sizes = tally(ring, xyz.shape[0])
    size, from_start = sizes.take(ring), rank - (sizes.cumsum(0) - sizes).take(ring)
    place = rank + WINDOW * (2 * ring + 1)
    turns = (from_start < WINDOW).long() - (from_start >= size - WINDOW).long()
    repeat = place + size * turns * (size > 2 * WINDOW)

    points = torch.cat([xyz, reflectivity.float()[:, None]], 1).index_select(0, order)
    filler = points.new_full((1, 4), _NOWHERE)
    line = torch.cat([filler, points]).index_select(0, operators.laid_out(place, repeat, WINDOW))
    positions, reflectivities = line[:, :3].T, line[:, 3]

    def search(places: Tensor) -> Tensor:
        distances, neighbours = operators.nearest_in_line(positions, places, WINDOW, k)
        differences = reflectivities.take(neighbours) - reflectivities.take(places)[:, None]
        missing = distances >= min(max_distance, _NOWHERE / 2) ** 2
        return torch.cat([distances.masked_fill(missing, torch.inf), differences.square()], 1)

    found = in_chunks(search, place, _CHUNK)
    found = found.index_select(0, torch.empty_like(order).scatter(0, order, rank))
    return found[:, :k], found[:, k:]
