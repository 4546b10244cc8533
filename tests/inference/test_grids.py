"""An occupancy model on a user's scan: what it is given, and where its grid lands."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pypcd4")
import torch
from scan_files import points_of, save_pcd
from scipy.spatial.transform import Rotation

import ringvox as package
from ringvox.errors import ConfigError
from ringvox.inference.results import resample_occupancy
from ringvox.inference.show import RecordingScenes, first_recording
from ringvox.structures import Grid, Occupancy


@pytest.fixture
def label(ringvox, occupancy_checkpoint):
    return lambda *args: ringvox("label", occupancy_checkpoint, *args, "--out", "out")


def occupied_fraction(xyz, voxels, placing="out/grid.json"):
    """Return the fraction of the points inside the grid that lie in an occupied voxel."""
    grid = json.loads(Path(placing).read_text())
    z, y, x, _ = np.load(voxels).T
    dense = np.zeros(grid["shape"], bool)
    dense[x, y, z] = True
    cells = np.floor((xyz - grid["origin"]) / grid["voxel_size"]).astype(int)
    cells = cells[((cells >= 0) & (cells < grid["shape"])).all(1)]
    assert len(cells) > 0.8 * len(xyz)
    return dense[tuple(cells.T)].mean()


def test_a_model_trained_with_sweeps_takes_a_bare_scan_only_on_request(
    label, occupancy_checkpoint, scan
):
    save_pcd("a.pcd", points_of(scan))
    for sweeps in ([], ["--sweeps=2"]):
        with pytest.raises(SystemExit, match="--sweeps"):
            label("a.pcd", *sweeps)
    with pytest.raises(ConfigError, match="`sweeps` 0"):
        package.load(occupancy_checkpoint)(points_of(scan))
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("move", "options"),
    [
        (lambda p: p, "--forward x --height 1.73"),
        (lambda p: p + np.array([0, 0, 1.73]), "--forward x --height 0"),
        (lambda p: p[:, [1, 2, 0]] * [-1000, -1000, 1000], "--forward z --up -y --units mm"),
        (lambda p: p + np.array([5e6, -7.13, 300]), "--origin 5e6 -7.13 300 --forward -x"),
    ],
)
def test_the_grid_lands_on_the_scan_in_any_axes_and_units(move, options, seen, label, scan):
    xyz = move(scan.xyz.double().numpy())
    x, y, z = xyz.T
    save_pcd("a.pcd", points_of(scan, x=x, y=y, z=z))
    label("a.pcd", "--sweeps=0", *options.split())
    assert occupied_fraction(xyz, "out/a.pcd.npy") > 0.999
    with first_recording(Path("out"), None) as recording:
        (panel,) = next(RecordingScenes(recording).frames())[1].panels
    assert np.abs(panel.xyz).max() < 100  # `show` draws it in metres, near the origin
    with pytest.raises(SystemExit):  # grid.json would be wrong for one of the two
        label("a.pcd", "--sweeps=0", "--overwrite", *options.split(), "--height=3")


def test_scans_with_viewpoints_get_grids_of_their_own(seen, label, scan):
    places = {"a": [30.0, 5, 2], "b": [33.05, 6, 2]}
    for name, place in places.items():
        x, y, z = (scan.xyz.double().numpy() + place).T
        path = Path(f"{name}.pcd")
        save_pcd(path, points_of(scan, x=x, y=y, z=z))
        line = f"VIEWPOINT {' '.join(map(str, place))}".encode()
        path.write_bytes(path.read_bytes().replace(b"VIEWPOINT 0.0 0.0 0.0", line))
    label("a.pcd", "b.pcd", "--sweeps=0")
    label("b.pcd", "a.pcd", "--sweeps=0", "--overwrite")
    for name, placing in (("a", "out/grid.json"), ("b", "out/b.pcd.grid.json")):
        xyz = scan.xyz.double().numpy() + places[name]
        assert occupied_fraction(xyz, f"out/{name}.pcd.npy", placing) > 0.999


def test_a_rotated_grid_is_resampled_without_holes():
    grid = Grid((12, 10, 4), (-1.0, -2.0, 0.5), 0.5)
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("zx", [0.6, 0.2]).as_matrix(), [7, 8, 9]
    labels = torch.randint(0, 4, grid.shape)
    result = resample_occupancy(Occupancy.from_dense(grid, labels), pose)
    centres = result.grid.centres(result.grid.unflatten(torch.arange(result.grid.size))).double()
    voxels = grid.locate((centres - torch.tensor(pose[:3, 3])) @ torch.tensor(pose[:3, :3]))
    inside = grid.contains(voxels)
    right = torch.zeros(len(voxels)).long().masked_scatter(inside, labels[*voxels[inside].T])
    assert torch.equal(result.dense().flatten().long(), right) and inside.sum() > 0.95 * grid.size


def test_overwrite_spares_an_edited_grid(seen, label, scan):
    save_pcd("a.pcd", points_of(scan))
    label("a.pcd", "--sweeps=0")
    label("a.pcd", "--sweeps=0", "--overwrite")
    edited = np.load("out/a.pcd.npy")[1:]
    np.save("out/a.pcd.npy", edited)
    with pytest.raises(SystemExit):
        label("a.pcd", "--sweeps=0", "--overwrite")
    assert np.array_equal(np.load("out/a.pcd.npy"), edited)
