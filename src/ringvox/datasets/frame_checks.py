"""Checks that every frame must pass, whoever wrote its reader.

Each `*_fault` function returns None, or the fault and its remedy as words to follow "it gave".
"""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.jit import cached_jit
from ringvox.structures import NOISE, Frame, Labels, LabelSpace, Occupancy, Scan

_DTYPES = {
    "xyz": torch.float32, "reflectivity": torch.float32, "ring": torch.int64, "lag": torch.float32,
    "source_index": torch.int64, "labels": torch.int64, "origin": torch.float32,
    "voxels": torch.int64,
}  # fmt: skip
_EXPONENT_BITS = np.uint32(0x7F800000)  # of a float32; all are set in NaN and the infinities

_Columns = TypeVar("_Columns", Scan, Occupancy)


def with_usual_dtypes(frame: Frame) -> Frame:
    """Convert a frame's tensors to float32 and int64, whatever dtypes its reader gave."""
    scan = _converted(frame.scan)
    occupancy = frame.occupancy and _converted(frame.occupancy)
    if scan is frame.scan and occupancy is frame.occupancy:
        return frame
    return replace(frame, scan=scan, occupancy=occupancy)


def _converted(columns: _Columns) -> _Columns:
    """Convert each tensor to its usual dtype, except float labels, which may not be class ids."""
    changes: dict[str, Any] = {
        name: values.to(_DTYPES[name])
        for name, values in vars(columns).items()
        if isinstance(values, Tensor)
        and values.dtype is not _DTYPES.get(name, values.dtype)
        and not (name == "labels" and values.is_floating_point())
    }
    return replace(columns, **changes) if changes else columns


def scan_fault(scan: Scan) -> str | None:
    """Check a scan's shapes and dtypes, its positions, and the range of its reflectivity."""
    points = len(scan.xyz)
    if fault := _layout_fault("xyz", scan.xyz, (points, 3)):
        return fault
    for name in ("reflectivity", "ring", "lag", "source_index"):
        if fault := _layout_fault(name, getattr(scan, name), (points,)):
            return fault
    if not _all_finite(_flat(scan.xyz).view(np.uint32)):
        return "points that are NaN or infinite. Leave them out, and their labels too"
    if not _all_within(_flat(scan.reflectivity), np.float32(1)):
        least, greatest = scan.reflectivity.aminmax()
        return f"reflectivity from {least:g} to {greatest:g}. Scale and clamp it to 0-1"
    return None


def truth_fault(truth: Labels | None, label_space: LabelSpace) -> str | None:
    """Check a frame's labels against a label space. The number of point labels is not checked."""
    last = label_space.num_classes
    if label_space.grid is not None:
        if not isinstance(truth, Occupancy):
            return "no Occupancy. Give one, since the label space has a grid"
        return _occupancy_fault(truth, label_space)
    if not isinstance(truth, Tensor):
        return "no tensor of point labels. Give (N,) classes"
    if fault := _layout_fault("labels", truth, (truth.numel(),)):
        return fault
    if not _all_within(_flat(truth), last):
        return (
            f"labels from {truth.min()} to {truth.max()}. Give the classes as 1 to {last}, and "
            "ignored points as 0"
        )
    return None


def _occupancy_fault(truth: Occupancy, label_space: LabelSpace) -> str | None:
    grid = truth.grid
    last = label_space.num_classes
    if grid != label_space.grid:
        return f"labels on {grid}. Give them on the label space's {label_space.grid}"
    labels = truth.every_label
    if labels is None:  # the voxels are listed, and not dense
        labels = truth.labels
        count = len(labels)
        if fault := _layout_fault("labels", labels, (count,)):
            return fault
        if fault := _layout_fault("voxels", truth.voxels, (count, 3)):
            return fault
        inside, ascending = _inside_and_ascending(truth.voxels.numpy(), grid.shape)
        if not inside:
            return f"voxels outside the grid of {list(grid.shape)}. Leave those out"
        if not ascending and len(grid.flatten(truth.voxels).unique()) < count:
            return "some voxels twice. Settle them with Occupancy.by_majority"
    ids = _flat(labels)
    if not _all_classes_or_noise(ids, ids.dtype.type(last), ids.dtype.type(NOISE)):
        wrong = ids[(ids < 0) | ((ids > last) & (ids != NOISE))][0]
        return f"the label {wrong}. Give the classes as 1 to {last}, and ignored voxels as {NOISE}"
    return None


def _layout_fault(name: str, values: object, shape: tuple[int, ...]) -> str | None:
    """Check that the field `name` is a tensor of this shape and of its usual dtype."""
    if not isinstance(values, Tensor):
        return f"{name} as {type(values).__name__}. Give a torch tensor"
    if values.shape != shape:
        return f"{name} of shape {list(values.shape)}. Give {list(shape)}"
    if values.dtype is not _DTYPES[name]:
        return f"{name} as {values.dtype}. Give whole numbers, as from .long()"
    return None


def _flat(values: Tensor) -> NDArray:
    return values.numpy().ravel()


# The loops below run on every frame. Each is one pass without branches, so that it vectorises.


@cached_jit(nogil=True)
def _all_finite(bits: NDArray[np.uint32]) -> bool:
    """Say whether float32 values, viewed as uint32, are all finite."""
    passed = True
    for index in range(len(bits)):
        passed &= np.uint32(bits[index] & _EXPONENT_BITS) != _EXPONENT_BITS
    return passed


@cached_jit(nogil=True)
def _all_within(values: NDArray, most: float) -> bool:
    """Say whether all values are from 0 to `most`."""
    passed = True
    for index in range(len(values)):
        passed &= (values[index] >= 0) & (values[index] <= most)
    return passed


@cached_jit(nogil=True)
def _all_classes_or_noise(ids: NDArray, last: int, noise: int) -> bool:
    passed = True
    for index in range(len(ids)):
        passed &= ((ids[index] >= 0) & (ids[index] <= last)) | (ids[index] == noise)
    return passed


@cached_jit(nogil=True)
def _inside_and_ascending(voxels: NDArray, shape: tuple[int, int, int]) -> tuple[bool, bool]:
    """Say whether (M, 3) voxels all lie in a grid, and whether they strictly ascend in C order."""
    inside = ascending = True
    previous = -1
    for row in range(len(voxels)):
        x, y, z = voxels[row, 0], voxels[row, 1], voxels[row, 2]
        inside &= ((x | y | z) >= 0) & (x < shape[0]) & (y < shape[1]) & (z < shape[2])
        offset = (x * shape[1] + y) * shape[2] + z
        ascending &= offset > previous
        previous = offset
    return inside, ascending
