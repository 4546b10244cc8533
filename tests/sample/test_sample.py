import numpy as np
import pytest
from PIL import Image

from ringvox.datasets import SAMPLE, NuScenesReader, SemanticKittiReader, resolve_root
from ringvox.datasets.semantickitti import sample as semantickitti
from ringvox.datasets.street import BOX, CYLINDER, ELLIPSOID, MATERIALS, cast


@pytest.mark.parametrize(("shape", "distance"), [(BOX, 8), (CYLINDER, 8.4), (ELLIPSOID, 9.04)])
def test_a_ray_meets_each_solid_where_geometry_says(shape, distance):
    solids = np.array([[BOX, 30, 0, 0, 1, 9, 9], [shape, 10, 0.6, 0.64, 2, 1, 1]])
    hits = cast(np.zeros(3), np.array([[1.0, 0, 0], [-1.0, 0, 0]]), solids, reach=80)
    assert hits.solid.tolist() == [1, -1]
    assert hits.distance[0] == pytest.approx(distance)


def test_the_sample_is_generated_once_is_marked_and_differs_between_splits(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    root = resolve_root(SAMPLE, SemanticKittiReader)
    monkeypatch.delattr(semantickitti, "Street")
    assert resolve_root(SAMPLE, SemanticKittiReader) == root
    train, val = (SemanticKittiReader(root, split) for split in ("train", "val"))
    assert train.synthetic and val.synthetic
    heights = [{r.scan(i).xyz[:, 2].sum().item() for i in r.frame_ids} for r in (train, val)]
    assert not heights[0] & heights[1]


def test_kitti_poses_bring_scans_together(kitti_root):
    from scipy.spatial import cKDTree

    folder, reader = kitti_root / "sequences/08", SemanticKittiReader(kitti_root)
    last_row = [0, 0, 0, 1]
    tr = np.array([*(folder / "calib.txt").read_text().split()[-12:], *last_row], float).reshape(
        4, 4
    )
    pose = (
        np.linalg.inv(tr)
        @ np.append(np.loadtxt(folder / "poses.txt")[2], last_row).reshape(4, 4)
        @ tr
    )
    first, third = (reader.frame(f"08/00000{n}").scan for n in (0, 2))
    moved = third.xyz.numpy() @ pose[:3, :3].T + pose[:3, 3]
    distances, nearest = cKDTree(first.xyz).query(moved)
    assert pose[0, 3] > 8
    assert (first.labels[nearest] == third.labels)[distances < 0.2].float().mean() > 0.9


def test_the_devkit_projects_points_onto_pixels_of_their_colour(nuscenes_root):
    from nuscenes import NuScenes

    devkit = NuScenes("v1.0-mini", str(nuscenes_root), verbose=False)
    sample = devkit.get("sample", NuScenesReader(nuscenes_root).frame_ids[0])["data"]
    devkit.colormap = dict.fromkeys(devkit.colormap, (0, 0, 0)) | {"flat.terrain": (255, 0, 0)}
    grass = []
    for channel in (name for name in sample if name.startswith("CAM")):
        pixels, colours, image = devkit.explorer.map_pointcloud_to_image(
            sample["LIDAR_TOP"], sample[channel], show_lidarseg=True
        )
        assert isinstance(image, Image.Image)
        u, v = pixels[:2].round().astype(int)
        grass.extend(np.asarray(image)[v, u][colours[:, 0] == 1])
    assert abs(np.median(grass, axis=0) - MATERIALS["grass"].colour).max() < 25
