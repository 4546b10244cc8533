"""The nuScenes reader against the devkit, on generated and on real frames."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from ringvox.datasets import NuScenesReader, OpenOccupancyReader
from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.errors import DataError
from ringvox.geometry import elevation
from ringvox.metrics import BenchmarkConfusion

pytest.importorskip("nuscenes")
from nuscenes import NuScenes
from nuscenes.eval.lidarseg.evaluate import LidarSegEval
from nuscenes.eval.lidarseg.utils import LidarsegClassMapper, get_samples_in_eval_set
from nuscenes.utils.data_classes import LidarPointCloud


@pytest.fixture(scope="module", params=["generated", "real"])
def root(request):
    if request.param == "real":
        return request.getfixturevalue("real_data") / "nuscenes"
    return request.getfixturevalue("nuscenes_root")


@pytest.fixture
def devkit(root, limit_devkit_to):
    return limit_devkit_to(NuScenes("v1.0-mini", str(root), verbose=False))


def test_the_split_and_the_class_map_are_the_devkits(root, devkit):
    reader, mapper = NuScenesReader(root), LidarsegClassMapper(devkit)
    assert reader.split == "mini_val"
    assert sorted(reader.frame_ids) == sorted(get_samples_in_eval_set(devkit, "mini_val"))
    ours = {raw: label for label, raw_ids in enumerate(NUSCENES.raw_ids) for raw in raw_ids}
    assert ours == mapper.fine_idx_2_coarse_idx_mapping
    names = mapper.coarse_name_2_coarse_idx_mapping
    assert [names[name] for name in NUSCENES.names[1:]] == list(range(1, 17))


@pytest.mark.parametrize(("sweeps", "min_distance"), [(0, 0.0), (3, 0.0), (10, 1.0), (10, 4.0)])
def test_sweeps_equal_the_devkits(root, devkit, sweeps, min_distance):
    reader = OpenOccupancyReader(root, sweeps=sweeps, min_distance=min_distance)
    for token in (reader.frame_ids[0], reader.frame_ids[-1]):
        cloud, lags = LidarPointCloud.from_file_multisweep(
            devkit, devkit.get("sample", token), "LIDAR_TOP", "LIDAR_TOP", sweeps + 1, min_distance
        )
        scan = reader.scan(token)
        np.testing.assert_allclose(scan.xyz, cloud.points[:3].T, atol=1e-4)
        np.testing.assert_allclose(scan.reflectivity * 255, cloud.points[3], atol=1e-4)
        np.testing.assert_allclose(scan.lag, lags[0], atol=1e-5)


def test_each_point_is_on_a_beam_of_the_sensor_that_measured_it(nuscenes_root):
    reader = OpenOccupancyReader(nuscenes_root, sweeps=3)
    scan = reader.scan(reader.frame_ids[0])
    degrees = torch.rad2deg(elevation(scan.xyz - scan.origin))
    torch.testing.assert_close(degrees, scan.ring % 32 * 40 / 31 - 30, atol=0.01, rtol=0)


def test_the_score_equals_lidarseg_eval(root, devkit, tmp_path):
    reader, confusion = NuScenesReader(root), BenchmarkConfusion(NUSCENES)
    for token in reader.frame_ids[:4]:
        truth = reader.truth(token)
        wrong = (torch.rand(len(truth)) < 0.3) | (truth == 0)
        reader.write_prediction(
            tmp_path, token, truth.where(~wrong, torch.randint_like(truth, 9, 17))
        )
        confusion.update(reader.read_prediction(tmp_path, token), truth)
    official = LidarSegEval(devkit, str(tmp_path), "mini_val")
    official.sample_tokens = reader.frame_ids[:4]
    expected, scores = official.evaluate(), confusion.scores()
    assert scores.summary["miou"] == pytest.approx(expected["miou"], abs=1e-7)
    assert scores.summary["fwiou"] == pytest.approx(expected["freq_weighted_iou"], abs=1e-7)
    for name, iou in scores.per_class.items():
        actual = np.nan if iou is None else iou
        assert actual == pytest.approx(expected["iou_per_class"][name], abs=1e-7, nan_ok=True)


def test_workers_are_not_sent_the_devkit(nuscenes_root):
    assert b"nuscenes.nuscenes" not in pickle.dumps(NuScenesReader(nuscenes_root))


def test_maps_are_not_needed_and_the_root_may_be_a_level_off(nuscenes_copy):
    shutil.rmtree(nuscenes_copy / "maps")
    for root in (nuscenes_copy, nuscenes_copy.parent, nuscenes_copy / "v1.0-mini"):
        assert len(NuScenesReader(root, "train").frame_ids) == 16


def test_a_frame_list_may_span_official_splits(nuscenes_root, tmp_path):
    tokens = [NuScenesReader(nuscenes_root, split).frame_ids[0] for split in ("val", "train")]
    (tmp_path / "mine.txt").write_text("\n".join(tokens))
    reader = NuScenesReader(nuscenes_root, str(tmp_path / "mine.txt"))
    assert [reader.prediction_path(t).parent.name for t in tokens] == ["mini_val", "mini_train"]
    (tmp_path / "mine.txt").write_text("abc")
    with pytest.raises(DataError, match=r"mine.txt lists 'abc'"):
        NuScenesReader(nuscenes_root, str(tmp_path / "mine.txt"))


def test_missing_parts_of_the_download_are_named(nuscenes_copy):
    reader = NuScenesReader(nuscenes_copy)
    for folder in ("sweeps", "lidarseg"):
        shutil.rmtree(nuscenes_copy / folder)
    with pytest.raises(DataError, match=r"pcd.bin is missing.*--data.sweeps 0"):
        OpenOccupancyReader(nuscenes_copy, sweeps=2).scan(reader.frame_ids[0])
    with pytest.raises(DataError, match=r"_lidarseg.bin is missing.*lidarseg download"):
        reader.truth(reader.frame_ids[0])
    with pytest.raises(DataError, match=r"v1.0-test, which is missing"):
        NuScenesReader(nuscenes_copy, "test")
    shutil.rmtree(nuscenes_copy / "samples")
    with pytest.raises(DataError, match="'mini_val' is empty"):
        NuScenesReader(nuscenes_copy)


def test_a_broken_table_is_named(nuscenes_copy):
    (nuscenes_copy / "v1.0-mini/ego_pose.json").write_text('[{"token":')
    with pytest.raises(DataError, match=r"ego_pose.json is missing or damaged"):
        NuScenesReader(nuscenes_copy)


def test_backwards_sweeps_are_later_scans_and_never_leave_the_split(nuscenes_root, tmp_path):
    reader = OpenOccupancyReader(nuscenes_root, sweeps=5)
    first, second = reader.frame_ids[:2]  # five scans apart
    backwards = reader.training_frame(first, None, backwards=True).scan
    assert backwards.lag.unique().tolist() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])
    # The two key frames together are one cloud, seen from either end.
    forwards = reader.scan(second)
    pairs = [(scan.xyz[scan.lag == 0], scan.xyz[scan.lag > 0.45]) for scan in (backwards, forwards)]
    distances = [torch.cdist(a.double(), b.double()) for a, b in pairs]
    torch.testing.assert_close(distances[0], distances[1].T, atol=1e-4, rtol=0)

    (tmp_path / "first.txt").write_text(first)
    alone = OpenOccupancyReader(nuscenes_root, str(tmp_path / "first.txt"))
    assert alone.training_frame(first, None, backwards=True).scan.lag.max() == pytest.approx(0.4)
