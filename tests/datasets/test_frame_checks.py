"""The checks of frames from a user's reader, which may return anything."""

from dataclasses import replace

import pytest
import torch

from ringvox.datasets import SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.datasets.joint import JointReader
from ringvox.errors import DataError
from ringvox.structures import NOISE, Occupancy
from ringvox.training.loading import FrameDataset
from ringvox.transforms import Augmentation


def overriding(base, method, change):
    """Make a subclass called Mine, in which `change` is applied to the result of `method`."""

    def changed(self, *args):
        return change(getattr(base, method)(self, *args))

    changed.__qualname__ = f"Mine.{method}"
    return type("Mine", (base,), {method: changed})


def refusals(reader):
    """Return the error message of each way of loading the reader's first frame."""
    with pytest.raises(DataError) as as_dataset:
        reader[0]
    with pytest.raises(DataError) as at_the_start:
        reader.screen()
    loaded = (
        FrameDataset(reader, labelled=True)[0],
        FrameDataset(reader, True, Augmentation())[0, 1],
    )
    return [str(error) for error in (as_dataset.value, at_the_start.value, *loaded)]


def cropped(scan):
    return scan.select(scan.xyz[:, 0] > 0)


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("scan", cropped, "labels, but Mine.scan"),
        ("scan", lambda s: s.map(lambda column: column.flip(0)), "order, but Mine.scan another"),
        ("scan", lambda s: s.from_sensor(s.xyz.flip(0), s.reflectivity, s.ring), "file's order"),
        ("scan", lambda s: replace(s, reflectivity=s.reflectivity * 255), "Mine.scan gave reflec"),
        ("scan", lambda s: replace(s, reflectivity=s.reflectivity * torch.nan), "from nan"),
        ("scan", lambda s: replace(s, xyz=s.xyz / s.lag[:, None]), "NaN or infinite"),
        ("scan", lambda s: replace(s, ring=s.ring[1:]), "Mine.scan gave ring of shape"),
        ("scan", lambda s: replace(s, xyz=s.xyz.numpy()), "xyz as ndarray"),
        ("truth", lambda labels: labels - 1, "Mine.truth gave labels from -1"),
        ("truth", lambda labels: labels + 19, "as 1 to 19"),
        ("truth", lambda labels: labels.float(), "whole numbers"),
        ("truth", lambda labels: labels[:, None], "labels of shape"),
        ("truth", lambda labels: None, "no tensor"),
    ],
)
def test_a_wrong_frame_is_refused_with_the_method_that_gave_it(method, change, message, kitti_root):
    reader = overriding(SemanticKittiReader, method, change)(kitti_root)
    assert all(message in each and "the frame 08/" in each for each in refusals(reader))


def test_with_sweeps_the_labels_are_counted_against_the_key_frame(kitti_root):
    frame = SemanticKittiReader(kitti_root, sweeps=2)[2]
    assert len(frame.scan.labels) == len(frame.scan) > len(frame.scan.key_frame())
    with pytest.raises(DataError, match=r"labels, but Mine\.scan"):
        overriding(SemanticKittiReader, "scan", cropped)(kitti_root, sweeps=2)[2]


def test_a_reader_that_makes_its_own_frames_is_checked_too(kitti_root):
    reader = overriding(SemanticKittiReader, "frame", lambda f: f.with_labels(f.scan.labels[1:]))
    with pytest.raises(DataError, match=r"Mine\.frame gave"):
        reader(kitti_root)[0]


def test_a_fault_in_a_joint_frame_names_the_reader_of_its_scan(kitti_root):
    voxels = overriding(SemanticKittiCompletionReader, "scan", cropped)(kitti_root)
    with pytest.raises(DataError, match=r"SemanticKittiReader\.truth gave .* but Mine\.scan"):
        JointReader(SemanticKittiReader(kitti_root), voxels)[0]


def without_noise(truth):
    return truth.map(lambda column: column[truth.labels != NOISE])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: replace(without_noise(t), labels=-without_noise(t).labels), "the label -"),
        (lambda t: replace(without_noise(t), labels=without_noise(t).labels + 256), "the label 2"),
        (lambda t: Occupancy.from_dense(t.grid, t.dense().clamp(max=20)), "the label 20"),
        (
            lambda t: replace(without_noise(t), voxels=without_noise(t).voxels - 9),
            "outside the grid",
        ),
        (lambda t: without_noise(t).map(lambda column: torch.cat([column, column[:1]])), "twice"),
        (
            lambda t: replace(without_noise(t), grid=replace(t.grid, voxel_size=0.4)),
            "labels on Grid",
        ),
        (lambda t: t.dense(), "no Occupancy"),
    ],
)
def test_wrong_voxels_are_refused(change, message, kitti_root):
    reader = overriding(SemanticKittiCompletionReader, "truth", change)(kitti_root)
    with pytest.raises(DataError, match=rf"Mine\.truth gave .*{message}"):
        reader[0]


def test_other_dtypes_from_a_reader_are_converted(kitti_root):
    def widened(scan):
        return replace(scan, xyz=scan.xyz.double(), ring=scan.ring.float())

    reader = overriding(
        overriding(SemanticKittiReader, "scan", widened), "truth", torch.Tensor.byte
    )
    frames = (vars(each(kitti_root)[0].scan) for each in (reader, SemanticKittiReader))
    torch.testing.assert_close(*frames, rtol=0, atol=0)


def test_a_user_s_reader_in_millimetres_is_warned_and_not_refused(kitti_root):
    reader = overriding(SemanticKittiReader, "scan", lambda s: s.moved(lambda xyz: xyz * 1000))
    oddities = reader(kitti_root).screen()
    assert len(oddities) == 3 and all("spreads over" in each.description for each in oddities)
