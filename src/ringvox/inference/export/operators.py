"""The steps of a sparse network that have no ONNX operator, written in standard ones.

Each function here is one operator to `torch.export`, and becomes a few ONNX nodes afterwards. No
`ScatterND` may get one row twice, since onnxruntime's threads then lose some of the updates.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from onnxscript import BOOL, DOUBLE, FLOAT, INT32, INT64, UINT64
from onnxscript import opset20 as op
from torch import Tensor

from ringvox.inference.export.forms import (
    END,
    Value,
    counting,
    filled,
    flat,
    ints,
    operator,
    some_rows,
    take,
    translates,
)

aten = torch.ops.aten

_DENSE_TAPS = 9  # that one matrix product takes


def forget_graph() -> None:
    """Drop the values that a graph's operators have shared."""
    for cached in (_voxel_tables, _pairs, _sorted_groups):
        cached.cache_clear()


def _run_numbers(ordered: Value) -> tuple[Value, Value]:
    """Mark each of (N,) sorted, non-negative values that is new, and number the runs from 1."""
    previous = op.Slice(op.Concat(ints(-1), ordered, axis=0), [0], [-1])
    is_new = op.Greater(ordered, previous)
    return is_new, op.CumSum(op.Cast(is_new, to=INT64.dtype), 0)


# Voxels


@operator(
    "(Tensor keys) -> (Tensor, Tensor)",
    lambda keys: (keys.new_empty(some_rows()), torch.empty_like(keys)),
)
def distinct(keys: Value) -> tuple[Value, Value]:
    """Return the sorted distinct values of (N,) non-negative keys, and each key's row in them.

    Sorting takes a third of the time of `Unique`.
    """
    ordered, order = op.TopK(keys, op.Shape(keys), largest=0)
    is_new, runs = _run_numbers(ordered)
    return op.Compress(ordered, is_new), op.ScatterElements(runs, order, op.Sub(runs, 1))


class _Axis(NamedTuple):
    """Numbers the coordinates that occur along one axis from 1, and gives 0 for any other."""

    ranks: Value  # by coordinate, counted from `low`
    low: Value
    count: Value  # of the numbers, with 0

    @classmethod
    def of(cls, coordinates: Value) -> "_Axis":
        with_origin = op.Concat(ints(0), coordinates, axis=0)  # since there may be none
        low = op.Sub(op.ReduceMin(with_origin), 1)
        length = op.Add(op.Sub(op.ReduceMax(with_origin), low), 2)
        ones = filled(op.Shape(coordinates), 1, INT64.dtype)
        occurs = op.ScatterElements(filled(length, 0, INT64.dtype), op.Sub(coordinates, low), ones)
        return cls(op.Mul(op.CumSum(occurs, 0), occurs), low, op.Add(op.ReduceSum(occurs), 1))

    def rank(self, coordinates: Value) -> Value:
        last = op.Squeeze(op.Sub(op.Shape(self.ranks), 1))
        return take(self.ranks, op.Clip(op.Sub(coordinates, self.low), 0, last))


@cache
def _voxel_tables(coords: Value) -> tuple[list[_Axis], Value, Value]:
    """Tabulate (V, 3) sorted voxels: the vertical column at each x and y, and each column's rows.

    Column 0 is empty, and an empty voxel has the row -1.
    """
    by_axis = [op.Gather(coords, axis, axis=1) for axis in range(3)]
    x, y, z = axes = [_Axis.of(each) for each in by_axis]
    places = op.Add(op.Mul(x.rank(by_axis[0]), y.count), y.rank(by_axis[1]))
    _, column = _run_numbers(places)
    no_columns = filled(op.Mul(x.count, y.count), 0, INT32.dtype)
    columns = op.ScatterElements(no_columns, places, op.Cast(column, to=INT32.dtype))

    count = op.Add(op.ReduceMax(op.Concat(ints(0), column, axis=0)), 1)
    places = op.Add(op.Mul(column, z.count), z.rank(by_axis[2]))
    rows = op.Cast(counting(op.Shape(places)), to=INT32.dtype)
    no_rows = filled(op.Mul(count, z.count), -1, INT32.dtype)
    return axes, columns, op.ScatterElements(no_rows, places, rows)


@operator(
    "(Tensor coords, Tensor anchors, int[] kernel, int[] periods) -> Tensor",
    lambda _, anchors, kernel, __: anchors.new_empty(
        (kernel[0] * kernel[1] * kernel[2], anchors.shape[0]), dtype=torch.int32
    ),
)
def rows_around(
    coords: Value, anchors: Value, kernel: Sequence[int], periods: Sequence[int]
) -> Value:
    """Compute `VoxelSet.around` for one frame, by two table look-ups in place of a search."""
    axes, columns, rows = _voxel_tables(coords)
    ranks = []
    for number, (axis, size, period) in enumerate(zip(axes, kernel, periods, strict=True)):
        offsets = op.Unsqueeze(ints(*(tap - (size - 1) // 2 for tap in range(size))), [1])
        coordinates = op.Add(op.Gather(anchors, number, axis=1), offsets)
        ranks.append(axis.rank(op.Mod(coordinates, period) if period else coordinates))
    x, y, z = ranks
    column = take(columns, op.Add(op.Unsqueeze(op.Mul(x, axes[1].count), [1]), y))
    first = op.Mul(op.Cast(column, to=INT64.dtype), axes[2].count)
    return op.Flatten(take(rows, op.Add(op.Unsqueeze(first, [2]), z)), axis=3)


# Convolution


@cache
def _pairs(sources: Value, tap: int) -> tuple[Value, Value]:
    """List the (P,) input rows and output rows of one tap of a (taps, V) kernel map."""
    inputs = op.Gather(sources, tap)
    outputs = flat(op.NonZero(op.GreaterOrEqual(inputs, op.Cast(0, to=INT32.dtype))))
    return op.Cast(op.GatherElements(inputs, outputs), to=INT64.dtype), outputs


def _convolved(features: Tensor, weight: Tensor, sources: Tensor, *_: object) -> Tensor:
    return features.new_empty(sources.shape[1], weight.shape[-1])


@operator("(Tensor features, Tensor weight, Tensor sources, bool centred) -> Tensor", _convolved)
def convolve_pairs(features: Value, weight: Value, sources: Value, centred: bool) -> Value:
    """Gather, multiply and add each tap's pairs, so that an empty tap costs no product."""
    taps, *_, channels = weight.shape
    multiply = op.Mul if len(weight.shape) == 2 else op.MatMul
    middle = taps // 2
    if centred:
        total = multiply(features, op.Gather(weight, middle))
    else:
        shape = op.Concat(op.Shape(sources, start=1), ints(channels), axis=0)
        total = filled(shape, 0, FLOAT.dtype)
    for tap in range(taps):
        if not centred or tap < middle:
            inputs, outputs = _pairs(sources, tap)
        elif tap > middle:  # opposite taps hold the same pairs, reversed
            outputs, inputs = _pairs(sources, taps - 1 - tap)
        else:
            continue
        products = multiply(op.Gather(features, inputs), op.Gather(weight, tap))
        total = op.ScatterND(total, op.Unsqueeze(outputs, [1]), products, reduction="add")
    return total


@operator("(Tensor features, Tensor weight, Tensor sources) -> Tensor", _convolved)
def convolve_dense(features: Value, weight: Value, sources: Value) -> Value:
    """Convolve a volume that has every cell, with a few taps side by side in each product."""
    taps, _, channels = weight.shape
    padded = op.Pad(features, [0, 0, 1, 0])  # which the row -1 reads
    products = []
    for first in range(0, taps, _DENSE_TAPS):
        span = [first], [first + _DENSE_TAPS]
        gathered = op.Flatten(op.Gather(padded, op.Transpose(op.Slice(sources, *span))))
        products.append(op.MatMul(gathered, op.Reshape(op.Slice(weight, *span), [-1, channels])))
    return op.Sum(*products)


# Sums and maxima over groups of rows


@cache
def _sorted_groups(group: Value) -> tuple[Value, Value]:
    return op.TopK(group, op.Shape(group), largest=0)


@translates(aten.index_add.default)
def _index_add(self: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    """Add numbers one by one; or sort rows by group, and take differences of their running sum."""
    assert (dim, alpha) == (0, 1)
    if len(source.shape) == 1:
        return op.ScatterElements(self, index, source, reduction="add")
    ordered, order = _sorted_groups(index)
    running = op.CumSum(op.Cast(op.Gather(source, order), to=DOUBLE.dtype), 0)
    is_new, _ = _run_numbers(ordered)
    is_last = op.Slice(op.Concat(is_new, filled([1], True, BOOL.dtype), axis=0), [1], [END])
    totals = op.Gather(running, flat(op.NonZero(is_last)))
    sums = op.Cast(op.Sub(totals, op.Slice(op.Pad(totals, [1, 0, 0, 0]), [0], [-1])), to=self.dtype)
    groups = op.Unsqueeze(op.Compress(ordered, is_last), [1])
    return op.ScatterND(self, groups, sums, reduction="add")


@operator(
    "(Tensor start, Tensor group, Tensor rows) -> Tensor", lambda start, *_: torch.empty_like(start)
)
def index_max(start: Value, group: Value, rows: Value) -> Value:
    """Raise the rows of `start` that (N,) `group` names to the (N, C) `rows`."""
    width = rows.shape[1]
    places = op.Add(op.Unsqueeze(op.Mul(group, width), [1]), ints(*range(width)))
    result = op.ScatterElements(flat(start), flat(places), flat(rows), reduction="max")
    return op.Reshape(result, op.Shape(start), allowzero=1)


# Torch's operators that its exporter lacks, or makes slow


@translates(aten.hypot.default)
def _hypot(self: Value, other: Value) -> Value:
    return op.Sqrt(op.Add(op.Mul(self, self), op.Mul(other, other)))


@translates(aten.__rshift__.Scalar, aten.__rshift__.Tensor)
def _shift_right(self: Value, other: Value) -> Value:
    """Shift a voxel's key, which is never negative."""
    unsigned = (op.Cast(each, to=UINT64.dtype) for each in (self, other))
    return op.Cast(op.BitShift(*unsigned, direction="RIGHT"), to=INT64.dtype)


@translates(aten.sort.default)
def _sort(self: Value, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    """Sort short rows by swapping whole columns. That takes a fifth of the time of `TopK`, which
    in onnxruntime 1.23 also crashes on a matrix with no rows."""
    values, order = op.TopK(self, op.Gather(op.Shape(self), [dim]), axis=dim, largest=descending)
    if len(self.shape) != 2 or dim == 0 or descending or not isinstance(self.shape[1], int):
        return values, order
    transposed = op.Transpose(self)
    columns = [op.Slice(transposed, [n], [n + 1]) for n in range(self.shape[1])]
    for last in range(1, len(columns)):
        for n in range(last, 0, -1):
            pair = columns[n - 1 : n + 1]
            columns[n - 1 : n + 1] = op.Min(*pair), op.Max(*pair)
    return op.Transpose(op.Concat(*columns, axis=0)), order


def _at_least(axes: int, tensors: Sequence[Value]) -> list[Value]:
    """Add leading axes for `vstack` and its kin, whose `SequenceMap` cannot be in a `Loop`."""
    new_axes = [list(range(axes - len(each.shape))) for each in tensors]
    return [
        op.Unsqueeze(t, new) if new else op.Identity(t)
        for t, new in zip(tensors, new_axes, strict=True)
    ]


@translates(aten.atleast_1d.Sequence)
def _at_least_1d(tensors: Sequence[Value]) -> list[Value]:
    return _at_least(1, tensors)


@translates(aten.atleast_2d.Sequence)
def _at_least_2d(tensors: Sequence[Value]) -> list[Value]:
    return _at_least(2, tensors)


@translates(aten.take.default)
def _take_flat(self: Value, index: Value) -> Value:
    return take(flat(self), index)


# Selecting and sampling


@operator("(Tensor mask) -> Tensor", lambda mask: mask.new_empty(some_rows(), dtype=torch.long))
def rows_where(mask: Value) -> Value:
    """List the rows at which an (N,) mask is true."""
    return flat(op.NonZero(mask))


@operator(
    "(Tensor table, Tensor rows, Tensor weights) -> Tensor",
    lambda table, rows, _: table.new_empty(rows.shape[1], table.shape[1]),
)
def weighted_rows(table: Value, rows: Value, weights: Value) -> Value:
    """Sum the (K, Q) `rows` of a (V, C) table under (K, Q) weights, which gives (Q, C)."""
    gathered = op.Gather(table, op.Transpose(rows))
    return op.Squeeze(op.MatMul(op.Unsqueeze(op.Transpose(weights), [1]), gathered), [1])
