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
from ringvox.inference.placement import placed
from ringvox.structures import Grid, Occupancy


@pytest.fixture
def label(ringvox, occupancy_checkpoint):
    return lambda *args: ringvox("label", occupancy_checkpoint, *args, "--out", "out")


def share_in_occupied(xyz, voxels, placing="out/grid.json"):
    """Of the points that are inside the grid, which most must be."""
    grid, (z, y, x, _) = json.loads(Path(placing).read_text()), np.load(voxels).T
    dense = np.zeros(grid["shape"], bool)
    dense[x, y, z] = True
    cells = np.floor((xyz - grid["origin"]) / grid["voxel_size"]).astype(int)
    cells = cells[((cells >= 0) & (cells < grid["shape"])).all(1)]
    assert len(cells) > 0.8 * len(xyz)
    return dense[tuple(cells.T)].mean()


def test_a_model_of_sweeps_takes_a_bare_scan_only_on_request(label, occupancy_checkpoint, scan):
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
def test_the_grid_lands_on_the_scan(move, options, seen, label, ringvox, scan):
    x, y, z = (xyz := move(scan.xyz.double().numpy())).T
    save_pcd("a.pcd", points_of(scan, x=x, y=y, z=z))
    label("a.pcd", "--sweeps=0", *options.split())
    assert share_in_occupied(xyz, "out/a.pcd.npy") > 0.999
    ringvox("show", "out", "--out", "a.png")
    with pytest.raises(SystemExit):  # grid.json would be wrong for one of the two
        label("a.pcd", "--sweeps=0", "--overwrite", *options.split(), "--height=3")


def test_scans_with_viewpoints_get_grids_of_their_own(seen, label, scan):
    places = {"a": [30.0, 5, 2], "b": [33.05, 6, 2]}
    for name, place in places.items():
        x, y, z = (scan.xyz.double().numpy() + place).T
        save_pcd(path := Path(f"{name}.pcd"), points_of(scan, x=x, y=y, z=z))
        line = f"VIEWPOINT {' '.join(map(str, place))}".encode()
        path.write_bytes(path.read_bytes().replace(b"VIEWPOINT 0.0 0.0 0.0", line))
    label("a.pcd", "b.pcd", "--sweeps=0")
    label("b.pcd", "a.pcd", "--sweeps=0", "--overwrite")
    for name, placing in (("a", "out/grid.json"), ("b", "out/b.pcd.grid.json")):
        xyz = scan.xyz.double().numpy() + places[name]
        assert share_in_occupied(xyz, f"out/{name}.pcd.npy", placing) > 0.999


def test_a_rotated_grid_is_resampled_without_holes():
    grid, pose = Grid((12, 10, 4), (-1.0, -2.0, 0.5), 0.5), np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("zx", [0.6, 0.2]).as_matrix(), [7, 8, 9]
    labels = torch.randint(0, 4, grid.shape)
    result = placed(Occupancy.from_dense(grid, labels), pose)
    centres = result.grid.centres(result.grid.unflatten(torch.arange(result.grid.size))).double()
    voxels = grid.locate((centres - torch.tensor(pose[:3, 3])) @ torch.tensor(pose[:3, :3]))
    inside = grid.contains(voxels)
    right = torch.zeros(len(voxels)).long().masked_scatter(inside, labels[*voxels[inside].T])
    assert torch.equal(result.dense().flatten().long(), right) and inside.sum() > 0.95 * grid.size


def test_overwrite_spares_an_edited_grid(seen, label, scan):
    save_pcd("a.pcd", points_of(scan))
    label("a.pcd", "--sweeps=0")
    label("a.pcd", "--sweeps=0", "--overwrite")
    np.save("out/a.pcd.npy", edited := np.load("out/a.pcd.npy")[1:])
    with pytest.raises(SystemExit):
        label("a.pcd", "--sweeps=0", "--overwrite")
    assert np.array_equal(np.load("out/a.pcd.npy"), edited)
