"""Random drives give their true poses and mount, and each fault in their poses is caught."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("kiss_icp")
from drive_files import Drive, moved, pose_of, save_folder, save_kitti
from scipy.spatial.transform import Rotation

from ringvox.datasets import SemanticKittiReader
from ringvox.datasets.street import BOX, Street
from ringvox.drives.drive import DriveOptions, RecordedDrive
from ringvox.drives.recording import Recording
from ringvox.errors import ConfigError
from ringvox.scans.conventions import level_axes

SEEDS = range(4)
COUNT = 14  # scans in a drive


def scanned(street, poses, period=0.1):
    """Simulate a 32-beam sensor at each of the poses."""
    scans = [street.scan(pose, np.linspace(8, -25, 32), 256) for pose in poses]
    rows = [np.column_stack([scan.xyz, scan.reflectivity]) for scan in scans]
    return Drive(rows, np.array(poses), np.arange(len(poses)) * period, [])


@cache
def random_drive(seed):
    """Return a slalom at a random speed and scan rate, with its sensor's height and rotation."""
    rng = np.random.default_rng(seed)
    street = Street(rng)
    period = rng.choice([0.05, 0.1, 0.2])
    height = rng.uniform(2, 3)
    step = rng.uniform(0.5, 1.2)
    poses = [street.vehicle_pose(0) @ pose_of(z=height, yaw=-5)]
    for turn in rng.uniform(2.5, 4) * np.resize([1, 1, 1, 1, -1, -1, -1, -1], COUNT - 1):
        poses.append(poses[-1] @ pose_of(yaw=turn / 2) @ pose_of(step, yaw=turn / 2))
    yaw = rng.choice([0, 90, -90, 30])
    roll = rng.choice([0, 180]) + rng.uniform(-8, 8)
    rotation = pose_of(yaw=yaw, pitch=rng.uniform(-20, 20), roll=roll)
    return scanned(street, poses, period).remounted(rotation), height, rotation


def recorded(drive, poses=None, named=True):
    """Save a drive with these poses and open it. `named` passes their file as --poses."""
    save_folder("in", drive.scans)
    np.savetxt("in/times.txt", drive.times)
    if poses is not None:
        save_kitti("in/poses.txt", poses)
    options = DriveOptions("in/poses.txt" if named and poses is not None else None)
    recording = Recording(sorted(Path("in").glob("*.bin")), Path("in"))
    return RecordedDrive(recording, SemanticKittiReader.sensor, options=options)


def errors(found, truth):
    """Return the largest position error in metres, and the largest rotation error in degrees."""
    off = np.linalg.inv(truth) @ found
    turns = Rotation.from_matrix(off[:, :3, :3]).magnitude()
    return np.linalg.norm(off[:, :3, 3], axis=1).max(), np.degrees(turns.max())


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drive_gives_its_true_poses_and_mount(seed, given):
    drive, height, rotation = random_drive(seed)
    found = recorded(drive, pose_of(900, -40, yaw=70) @ drive.poses if given else None)
    metres, degrees = errors(found.sensor_poses(found.numbers), drive.relative)
    assert metres < (1e-6 if given else 0.4) and degrees < (1e-3 if given else 2)
    mount = found.mount.conventions
    level = np.eye(4)
    tilt = Rotation.from_euler("xyz", mount.tilt or (0, 0, 0), degrees=True).as_matrix()
    level[:3, :3] = tilt @ level_axes(mount.forward, mount.up)
    assert errors(level[None], rotation)[1] < 2 and mount.height == pytest.approx(height, abs=0.05)


def stretched(step, factor):
    return pose_of(*step[:3, 3] * (factor - 1)) @ step


MIRROR = np.diag([-1, -1, -1, 1])
FAULTS = {  # what becomes of each step from some scan on
    "freezes": lambda step: np.eye(4),
    "twice as far": lambda step: stretched(step, 2),
    "centimetres": lambda step: stretched(step, 100),
    "no rotations": lambda step: pose_of(*step[:3, 3]),
    "backwards": lambda step: MIRROR @ step @ MIRROR,
    "turns the wrong way": lambda step: pose_of(*step[:3, 3]) @ np.linalg.inv(stretched(step, 0)),
    "of another frame": lambda step: (
        pose_of(yaw=-60, roll=40) @ step @ np.linalg.inv(pose_of(yaw=-60, roll=40))
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_wrong_poses_are_refused_near_the_scan_where_they_start(seed, fault):
    drive = random_drive(seed)[0]
    start = np.random.default_rng([seed, len(fault)]).integers(1, COUNT - 4)
    poses = list(drive.poses[:start])
    for step in np.linalg.inv(drive.poses[start - 1 : -1]) @ drive.poses[start:]:
        poses.append(poses[-1] @ FAULTS[fault](step))
    soon_after = "|".join(str(start + n) for n in range(4))
    with pytest.raises(ConfigError, match=rf"to scan ({soon_after}) "):
        recorded(drive, poses)


@pytest.mark.parametrize("seed", [0, 3])
def test_a_lone_wrong_pose_is_replaced_by_estimates_and_a_jump_starts_a_part(seed):
    drive = random_drive(seed)[0]
    place = 4 + 2 * seed
    poses = drive.poses.copy()
    poses[place] = pose_of(y=2) @ poses[place]
    found = recorded(drive, poses, named=False)
    assert found.pose_source is None
    assert errors(found.sensor_poses(found.numbers), drive.relative)[0] < 0.4
    poses[place:] = np.linalg.inv(drive.poses[place]) @ drive.poses[place:]  # odometry restarts
    parts = [stamped.part for stamped in recorded(drive, poses).stamped_poses.values()]
    assert parts == [int(number >= place) for number in range(COUNT)]


@pytest.mark.parametrize("place", ["tunnel", "field"])
def test_a_featureless_scene_accepts_given_poses_and_gets_no_estimates(place):
    street = Street(np.random.default_rng(0))
    street._solids, street._materials = [], []
    street._add("road", BOX, 0, 0, -1, (900, 900, 1))
    if place == "tunnel":
        street._add("building", BOX, 0, 0, 5, (900, 12, 1))
        for y in (-5.5, 5.5):
            street._add("building", BOX, 0, y, 0, (900, 1, 6))
    street.solids = np.array(street._solids)
    street.reflectivities = street._per_solid("reflectivity")
    drive = scanned(street, [pose_of(2 * n, 0.3 * np.sin(n / 4), 1.73) for n in range(8)])
    assert not recorded(drive).is_drive
    found = recorded(drive, drive.poses)
    np.testing.assert_allclose(found.sensor_poses(found.numbers), drive.relative, atol=1e-6)
    with pytest.raises(ConfigError, match="do not fit"):  # but they do show a climb
        recorded(drive, [pose_of(z=n) @ pose for n, pose in enumerate(drive.poses)])


def test_scans_in_a_map_s_frame_are_not_estimated_when_their_poses_fail():
    drive = random_drive(0)[0]
    scans = [moved(pose, scan) for pose, scan in zip(drive.poses, drive.scans, strict=True)]
    scans[5:] = [moved(pose_of(yaw=5 * n), scan) for n, scan in enumerate(scans[5:])]
    with pytest.raises(ConfigError, match="stored in that frame"):
        recorded(drive._replace(scans=scans), drive.poses, named=False)


def test_odometry_follows_sharp_turns_and_a_partial_scan():
    street = Street(np.random.default_rng(5))
    turns = enumerate([0, 6, 10, 40, 56, 99, 108, 85])
    drive = scanned(
        street, [street.vehicle_pose(n / 10) @ pose_of(z=1.73, yaw=yaw) for n, yaw in turns]
    )
    drive.scans[2] = drive.scans[2][drive.scans[2][:, 0] > np.abs(drive.scans[2][:, 1])]
    found = recorded(drive)
    metres, degrees = errors(found.sensor_poses(found.numbers), drive.relative)
    assert metres < 0.3 and degrees < 2
