"""RAPiD's neighbour search for an ONNX file: in a window of a ring, and then in the whole ring."""

from typing import Any

import torch
from onnxscript import FLOAT, INT64, ir
from onnxscript import opset20 as op
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import tally
from ringvox.geometry import azimuth, planar_range
from ringvox.inference.export import operators
from ringvox.inference.export.chunks import in_chunks
from ringvox.inference.export.forms import (
    END,
    Value,
    counting,
    filled,
    ints,
    operator,
    some_rows,
    take,
)

_WINDOW = 32  # points each way in azimuth, which is enough for nine points in ten or more
_WINDOW_CHUNK, _RING_CHUNK = 8192, 16  # points, whose distances fit a CPU's cache
_NOWHERE = 1e9  # metres; the place of a filler


def nearest_in_ring(
    xyz: Tensor, reflectivity: Tensor, ring: Tensor, _frame: Tensor, k: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    """Compute `neighbours.nearest_neighbours` for the rings of one scan.

    The rings are laid end to end in one line. Around each is a margin of one window, which
    repeats its other end if the ring is so long that no window then holds a point twice.
    """
    window, reach = max(_WINDOW, k), min(max_distance, _NOWHERE / 2)
    xyz = xyz.float()
    points = torch.column_stack([xyz, reflectivity.float(), azimuth(xyz)])
    order = (ring * 8 + points[:, 4].double()).argsort()  # as 8 > 2 pi
    points, ring = points.index_select(0, order), ring.take(order)
    ring = (ring != torch.cat([ring[:1], ring])[:-1]).cumsum(0)
    rank = torch.arange(xyz.shape[0])
    sizes = tally(ring, xyz.shape[0])
    size, start = sizes.take(ring), (sizes.cumsum(0) - sizes).take(ring)
    place = rank + window * (2 * ring + 1)
    turns = (rank - start < window).long() - (rank - start >= size - window).long()
    repeat = place + size * turns * (size > 2 * window)

    padded = torch.cat([points, points.new_full((k, 5), _NOWHERE)])
    line = padded.index_select(0, _laid_out(place, repeat, window)).T
    line_xyz, line_reflectivity, line_azimuth = line[:3], line[3], line[4]
    # A fourth coordinate keeps the rings apart.
    xyzr = torch.cat([padded[:, :3].T, pad(ring * _NOWHERE, (0, k))[None]])
    all_reflectivity = padded[:, 3]

    def described(nearest: tuple[Tensor, Tensor], own: Tensor, values: Tensor) -> Tensor:
        distances, neighbours = nearest
        differences = values.take(neighbours) - values.take(own)[:, None]
        distances = distances.masked_fill(distances >= reach**2, torch.inf)
        return torch.cat([distances, differences.square()], 1)

    def search_window(places: Tensor) -> Tensor:
        nearest = _nearest_in_line(line_xyz, places, window, k)
        return described(nearest, places, line_reflectivity)

    def search_ring(rows: Tensor) -> Tensor:
        first, last = rows[:1], rows[-1:]
        stop = start.take(last) + size.take(last) + k
        nearest = _nearest_in_span(xyzr, rows, start.take(first), stop, k)
        return described(nearest, rows, all_reflectivity)

    found = in_chunks(search_window, place, _WINDOW_CHUNK)
    # No point beyond the window is nearer than the vertical plane through that end of it.
    ends = [(line_azimuth.take(place + step) - points[:, 4]).sin() for step in (-window, window)]
    clearance = planar_range(points[:, :3]) * ends[0].abs().minimum(ends[1].abs())
    unsure = (found[:, k - 1].clamp(max=reach**2) > clearance.square()) | (size <= 2 * window)
    rows = operators.rows_where(unsure)
    found = found.index_copy(0, rows, in_chunks(search_ring, rows, _RING_CHUNK))
    found = found.index_select(0, torch.empty_like(order).scatter(0, order, rank))
    return found[:, :k], found[:, k:]


@operator(
    "(Tensor place, Tensor repeat, int margin) -> Tensor",
    lambda place, *_: place.new_empty(some_rows()),
)
def _laid_out(place: Value, repeat: Value, margin: int) -> Value:
    """Number the points at both of their (N,) places in a line, which is -1 elsewhere."""
    length = op.Add(op.ReduceMax(op.Concat(ints(margin), place, axis=0)), margin + 1)
    numbers = counting(op.Shape(place))
    line = op.ScatterElements(filled(length, -1, INT64.dtype), place, numbers)
    return op.ScatterElements(line, repeat, numbers)


def _squared_lengths(gaps: Value, axes: int) -> Value:
    """Reduce (axes, M) vectors to (1, M). A matrix product does that faster than `ReduceSum`."""
    return op.MatMul(op.Constant(value=ir.tensor([[1.0] * axes], FLOAT.dtype)), op.Mul(gaps, gaps))


def _traced_nearest(points: Tensor, own: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return points.new_empty(own.shape[0], rest[-1]), own.new_empty(own.shape[0], rest[-1])


@operator("(Tensor line, Tensor place, int window, int k) -> (Tensor, Tensor)", _traced_nearest)
def _nearest_in_line(line: Value, place: Value, window: int, k: int) -> tuple[Value, Value]:
    """Find the k nearest of (3, L) points within `window` places of each of (N,) rising places.

    Returns their (N, k) squared distances, and their places.
    """
    first = op.Slice(place, [0], [1])
    stop = op.Add(op.Slice(place, [-1], [END]), window + 1)
    line = op.Slice(line, op.Sub(first, window), stop, [1])
    offsets, columns = [], []
    for step in range(1, window + 1):
        gaps = op.Sub(op.Slice(line, [step], [END], [1]), op.Slice(line, [0], [-step], [1]))
        squared = _squared_lengths(gaps, 3)
        offsets += [step, -step]
        columns.append(op.Slice(squared, [window], [step - window or END], [1]))
        columns.append(op.Slice(squared, [window - step], [-window], [1]))
    distances, chosen = op.TopK(op.Transpose(op.Concat(*columns, axis=0)), [k], largest=0)
    rows = op.Sub(place, first)
    steps = take(ints(*offsets), op.Gather(chosen, rows))
    return op.Gather(distances, rows), op.Add(op.Unsqueeze(place, [1]), steps)


@operator(
    "(Tensor points, Tensor rows, Tensor start, Tensor stop, int k) -> (Tensor, Tensor)",
    _traced_nearest,
)
def _nearest_in_span(
    points: Value, rows: Value, start: Value, stop: Value, k: int
) -> tuple[Value, Value]:
    """Find the k nearest others to (N,) `rows` of (4, L) points, between `start` and `stop`.

    Returns their (N, k) squared distances, and their rows.
    """
    span = op.Unsqueeze(op.Slice(points, start, stop, [1]), [1])
    gaps = op.Sub(span, op.Unsqueeze(op.Gather(points, rows, axis=1), [2]))
    squared = op.Reshape(_squared_lengths(op.Flatten(gaps), 4), op.Shape(gaps, start=1))
    distances, chosen = op.TopK(squared, [k + 1], largest=0)
    chosen = op.Add(chosen, start)
    # The nearest is the point itself, or else its duplicate, which then takes the point's place.
    nearest, others = op.Slice(chosen, [0], [1], [1]), op.Slice(chosen, [1], [END], [1])
    others = op.Where(op.Equal(others, op.Unsqueeze(rows, [1])), nearest, others)
    return op.Slice(distances, [1], [END], [1]), others
