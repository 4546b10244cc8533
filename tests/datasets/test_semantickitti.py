import shutil

import numpy as np
import pytest
import torch

from ringvox.datasets import SemanticKittiReader
from ringvox.datasets.reader import SYNTHETIC_MARKER
from ringvox.errors import DataError

SCAN, LABELS = "sequences/08/velodyne/000000.bin", "sequences/08/labels/000000.label"


def test_the_root_may_be_any_of_the_download_s_three_levels(kitti_root, tmp_path):
    (tmp_path / "dataset").symlink_to(kitti_root)
    for root in (tmp_path, kitti_root, kitti_root / "sequences"):
        assert SemanticKittiReader(root).frame_ids == ["08/000000", "08/000001", "08/000002"]


def test_official_splits_count_their_frames_on_disk_and_in_full(kitti_copy):
    (kitti_copy / "sequences" / SYNTHETIC_MARKER).unlink()
    (kitti_copy / "sequences/00/velodyne/._000000.bin").write_bytes(b"x")
    readers = [SemanticKittiReader(kitti_copy, split) for split in ("train", "trainval", "test")]
    sizes = [(len(reader.frame_ids), reader.expected_frames) for reader in readers]
    assert sizes == [(30, 19130), (33, 23201), (3, 20351)]
    assert not any(frame_id.startswith("08") for frame_id in readers[0].frame_ids)
    assert readers[2].frame("11/000000", labelled=False).scan.labels is None


def test_rings_recovered_from_the_point_order_equal_the_beams(kitti_root):
    scan = SemanticKittiReader(kitti_root).scan("08/000000")
    degrees = torch.rad2deg(torch.asin(scan.xyz[:, 2] / scan.xyz.norm(dim=1)))
    assert torch.equal(scan.ring, ((3 - degrees) / 28 * 63).round().long())


def test_raw_ids_map_to_classes_and_back(kitti_copy, tmp_path):
    reader = SemanticKittiReader(kitti_copy)
    raw = np.fromfile(kitti_copy / LABELS, "<u4")
    raw[:5] = [252 + (7 << 16), 60, 13, 52, 81]
    raw.tofile(kitti_copy / LABELS)
    truth = reader.truth("08/000000")
    assert truth[:5].tolist() == [1, 9, 5, 0, 19]
    reader.write_prediction(tmp_path, "08/000000", truth)
    written = np.fromfile(tmp_path / "sequences/08/predictions/000000.label", "<u4")
    assert written[:5].tolist() == [10, 40, 20, 0, 81]


def test_a_frame_list_may_have_a_bom_crlf_comments_and_repeats(kitti_root, tmp_path):
    split = tmp_path / "mine.txt"
    split.write_bytes(b"\xef\xbb\xbf# two\r\n08/000002 \r\n\r\n00/000001\r\n08/000002")
    assert SemanticKittiReader(kitti_root, str(split)).frame_ids == ["08/000002", "00/000001"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "lists no frames"),
        (b"8/4", "like 08/000004"),
        (b"08/000077", "000077.bin is missing"),
        ("08/000000".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_frame_list_is_named(kitti_root, tmp_path, content, message):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(DataError, match=f"mine.txt.*{message}"):
        SemanticKittiReader(kitti_root, str(tmp_path / "mine.txt"))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SCAN, lambda data: data[:-5], "000000.bin is truncated"),
        (SCAN, lambda data: data[:-16], "000000.label holds .*000000.bin has"),
        (SCAN, lambda data: b"\xff" * 4 + data[4:], "000000.bin holds NaN"),
        (LABELS, lambda data: data[:-4], "000000.label holds .* labels but"),
        (LABELS, lambda data: b"\x07\0\0\0" + data[4:], "000000.label holds the id 7"),
    ],
)
def test_a_damaged_file_is_named(kitti_copy, file, damage, message):
    (kitti_copy / file).write_bytes(damage((kitti_copy / file).read_bytes()))
    with pytest.raises(DataError, match=message):
        SemanticKittiReader(kitti_copy).frame("08/000000")


def test_a_wrong_root_or_an_empty_split_is_named(kitti_copy, tmp_path):
    with pytest.raises(DataError, match="nowhere is not a folder"):
        SemanticKittiReader(tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="holds no sequences"):
        SemanticKittiReader(tmp_path / "empty")
    with pytest.raises(DataError, match="'valid' is neither a file nor"):
        SemanticKittiReader(kitti_copy, "valid")
    shutil.rmtree(kitti_copy / "sequences/08")
    with pytest.raises(DataError, match="'val' is empty"):
        SemanticKittiReader(kitti_copy)


def test_real_frames_have_64_rings_and_the_road_below_the_sensor(real_data):
    reader = SemanticKittiReader(real_data / "semantickitti", "trainval")
    for frame_id in reader.frame_ids[:25]:
        scan = reader.frame(frame_id).scan
        assert scan.ring.max() == 63
        assert scan.xyz[scan.labels == 9, 2].median() == pytest.approx(-1.73, abs=0.2)
