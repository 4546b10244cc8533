"""What a model is given along a drive: its sweeps, in the frame that it was trained in."""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("kiss_icp")
import torch
from drive_files import generated, moved, pose_of, save_drive, save_folder, save_kitti
from scan_files import save_las, save_pcd, save_ply

import ringvox as package
from ringvox.datasets import Occ3DReader, OpenOccupancyReader, SemanticKittiReader
from ringvox.datasets.drive import choose_sweeps, merge_sweeps
from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.own.reader import FolderReader
from ringvox.drives.drive import RecordedDrive
from ringvox.drives.recording import Recording
from ringvox.errors import ConfigError
from ringvox.models import RapidSeg
from ringvox.sensors import Conventions

FIELDS = [(name, "f4") for name in ("x", "y", "z", "intensity")]
REAL_FORWARD = RapidSeg.forward  # which the fixture `seen` replaces


@pytest.fixture
def label_with_sweeps(ringvox, occupancy_checkpoint):
    """Run `label` with a model that was trained on sweeps."""
    return lambda *args: ringvox("label", occupancy_checkpoint, *args, "--out=out")


def sweeps_in(scan):
    """List the lags of a merged scan's sweeps, in seconds."""
    return scan.lag.unique().double().round(decimals=3).tolist()[1:]


def save_scene(reader, rotation):
    """Save the nuScenes scans up to a frame as a bag with /tf, and return that frame's id."""
    frame_id = reader.frame_ids[1]
    drive = reader.drive
    frame = reader.key_frame(frame_id)
    rows = drive.sweep_keys(frame.row, 99)[::-1]
    times = drive.index.timestamps[rows] * 1e-6
    mount = drive.index.ego_from_lidar[frame.number]
    scans = [np.fromfile(drive.scan_path(row), "<f4").reshape(-1, 5) for row in rows]
    scans = [
        np.column_stack([s[:, :3] @ rotation[:3, :3], s[:, 3].round(), s[:, 4]]) for s in scans
    ]
    poses = drive.poses(rows) @ np.linalg.inv(mount)
    tf = [(t, "map", "base_link", pose) for t, pose in zip(times - times[0], poses, strict=True)]
    save_drive(
        "a.bag", scans, times - times[0], tf=tf, static=[("base_link", "lidar", mount @ rotation)]
    )
    return frame_id


@pytest.mark.parametrize(
    ("benchmark", "rotation"),
    [
        (OpenOccupancyReader, pose_of()),
        (OpenOccupancyReader, pose_of(yaw=90)),
        (OpenOccupancyReader, pose_of(yaw=30, pitch=20, roll=180)),
        (Occ3DReader, pose_of(yaw=-90)),
    ],
)
def test_a_bag_gives_the_frame_that_the_dataset_does(
    benchmark, rotation, nuscenes_root, label_with_sweeps, occupancy_checkpoint, seen, monkeypatch
):
    predictor = package.load(occupancy_checkpoint)
    predictor.label_spaces = {"occ": benchmark.label_space}
    predictor.spec = replace(
        predictor.spec, inputs=replace(predictor.spec.inputs, min_distance=4.0)
    )
    monkeypatch.setattr("ringvox.inference.label.load", lambda *_: predictor)
    reader = benchmark(nuscenes_root, sweeps=3, min_distance=4.0)
    expected = reader.scan(save_scene(reader, rotation))
    label_with_sweeps("a.bag", "--sweeps=3")
    assert len(sweeps_in(expected)) == 3
    for name in ("xyz", "origin", "lag", "reflectivity"):
        torch.testing.assert_close(
            getattr(seen[-1], name), getattr(expected, name), atol=3e-3, rtol=0
        )


@pytest.mark.parametrize(
    ("interval", "lags"),
    [
        (0.1, [0.1, 0.2, 0.3, 0.4]),
        (0.104, [0.104, 0.208, 0.312, 0.416]),
        (0.05, [0.1, 0.2, 0.3, 0.4]),
        (0.2, [0.2, 0.4]),
        (1, []),
    ],
)
def test_sweeps_span_the_same_time_at_any_rate(interval, lags, occupancy_checkpoint, seen):
    predictor = package.load(occupancy_checkpoint)
    inputs = replace(predictor.spec.inputs, sweeps=4)
    predictor.spec = replace(predictor.spec, inputs=inputs, sweep_period=0.1)
    drive = predictor.drive()
    scan = generated().scans[0][::8]
    for number in range(12):
        drive.predict(scan, number * interval, np.eye(4))
    assert sweeps_in(seen[0]) == [] and sweeps_in(seen[-1]) == lags
    assert choose_sweeps(np.arange(9) * interval, 4, None) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("cause", ["gap", "jump", "another place"])
def test_sweeps_never_reach_across_a_break(cause, label_with_sweeps, seen, capsys):
    drive = generated()
    options = ["--sweeps=2"]
    later = np.arange(6) >= 3
    scans = drive.scans[:3] + generated(seed=int(cause == "another place")).scans[3:]
    gap = 5 if cause == "gap" else 0
    save_drive("a.bag", scans, np.where(later, drive.times + gap, drive.times))
    if cause == "jump":
        save_kitti(
            "p.txt", [pose_of(y=50 * n) @ p for n, p in zip(later, drive.poses, strict=True)]
        )
        options.append("--poses=p.txt")
    label_with_sweeps("a.bag", *options)
    assert [len(sweeps_in(scan)) for scan in seen] == [0, 1, 2, 0, 1, 2]
    assert "message 3 of /top/points starts a new segment" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("height", "rotation", "words"),
    [
        (1.73, pose_of(), "z up (from the ground) and x ahead (the direction of travel)"),
        (2.6, pose_of(yaw=-90), "y ahead (the direction of travel), and is 2."),
        (1.2, pose_of(roll=180), "-z up"),
        (1.73, pose_of(yaw=-90, roll=-90), "-y up (from the ground) and z ahead"),
        (2.2, pose_of(pitch=15), "pitch 15°"),
        (2.2, pose_of(pitch=-2), "pitch -2°"),
    ],
)
def test_the_mount_is_found_from_the_scans(height, rotation, words, label, seen, capsys):
    level = generated(height=height)
    save_folder("in", level.remounted(rotation).scans)
    label("in")
    assert words in capsys.readouterr().out
    near = np.linalg.norm(level.scans[0][:, :3], axis=1) < 20
    expected = level.scans[0][near, :3] + [0, 0, height - 1.73]
    np.testing.assert_allclose(seen[0].xyz[near], expected, atol=1e-5 if height == 1.73 else 0.2)


def test_a_drive_that_starts_at_rest_still_shows_which_way_is_ahead(label, seen):
    level = generated()
    scans = level.remounted(pose_of(yaw=90)).scans
    save_drive(
        "a.bag",
        [scans[0]] * 6 + scans,
        np.arange(12) / 10,
        static=[("base_link", "lidar", np.eye(4))],
    )
    label("a.bag")
    np.testing.assert_allclose(seen[0].xyz, level.scans[0][:, :3], atol=1e-5)


def test_height_comes_from_the_option_or_the_ground_if_base_link_is_raised(label, seen):
    drive = generated(height=2.6)
    save_drive("a.bag", drive.scans, drive.times, static=[("base_link", "lidar", pose_of(z=1.7))])
    for options, lift in (([], 0.87), (["--height=2"], 0.27)):
        label("a.bag", "--overwrite", *options)
        np.testing.assert_allclose(seen[-1].xyz[:, 2], drive.scans[-1][:, 2] + lift, atol=0.03)


def test_the_live_api_gives_the_same_inputs_poses_and_map_as_label(
    label_with_sweeps, occupancy_checkpoint, seen
):
    drive = generated()
    save_folder("in", drive.scans)
    label_with_sweeps("in", "--map=map.ply")
    live = package.load(occupancy_checkpoint).drive(map=True, forward="x")
    for scan, time, expected in zip(drive.scans, drive.times, list(seen), strict=True):
        live.predict(scan.astype("f4"), time)
        torch.testing.assert_close(seen[-1].xyz, expected.xyz)
    assert len(sweeps_in(seen[-1])) == 2
    np.testing.assert_allclose(live.pose[:3].ravel(), np.loadtxt("out/poses.txt")[-1], atol=1e-6)
    (saved,) = live.map.save("live.ply")
    assert saved.read_bytes() == saved.with_name("map.ply").read_bytes()
    for bad in (partial(live.predict, scan, 1.0, np.eye(4)), partial(live.predict, scan, np.nan)):
        with pytest.raises(ConfigError):
            bad()


def test_a_second_odometry_is_not_taken_for_the_mount(label, capsys):
    drive = generated()
    rows = [
        (t, "odom", frame, offset @ pose)
        for t, pose in zip(drive.times, drive.poses, strict=True)
        for frame, offset in (("lidar", np.eye(4)), ("base_link", pose_of(50, yaw=40)))
    ]
    save_drive("a.bag", drive.scans, drive.times, tf=rows)
    label("a.bag")
    assert "x ahead (the direction of travel)" in capsys.readouterr().out


def test_a_roof_is_not_the_ground(label, capsys):
    rng = np.random.default_rng(0)
    roof = np.column_stack([rng.uniform(-15, 15, (9000, 2)), np.full(9000, 3.0), rng.random(9000)])
    save_folder(
        "in", [np.vstack([s[(s[:, 2] > -1.2) & (s[:, 2] < 3)], roof]) for s in generated().scans]
    )
    label("in", "--poses=estimate")
    assert "has z up (as in training)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stated", "order", "remedy"),
    [
        (pose_of(z=1.73, pitch=15), 1, "--tilt"),
        (pose_of(z=1.73, yaw=90), 1, "--forward"),
        (None, -1, "--forward"),
    ],
)
def test_a_doubtful_mount_is_refused_with_options_that_settle_it(
    stated, order, remedy, label, seen
):
    drive = generated()
    static = [] if stated is None else [("base_link", "lidar", stated)]
    save_drive("a.bag", drive.scans[::order], drive.times, static=static)
    with pytest.raises(SystemExit, match=remedy) as refusal:
        label("a.bag")
    offered = re.search(r"--up.*?(?=\. )|--forward x", str(refusal.value))[0]
    label("a.bag", *offered.split())
    np.testing.assert_allclose(seen[0].xyz, drive.scans[::order][0][:, :3], atol=1e-4)


@pytest.mark.parametrize("save", [save_pcd, save_ply, save_las])
def test_finetuning_keeps_the_mount_that_label_found(save, label, finetune, seen, monkeypatch):
    Path("in").mkdir()
    for number, scan in enumerate(generated(height=2.4).remounted(pose_of(yaw=-90, roll=6)).scans):
        points = np.rec.fromarrays([*scan.T[:3], (scan[:, 3] * 255).round()], dtype=FIELDS)
        save(Path(f"in/{number}.{save.__name__[-3:]}"), points)
    label("in")
    for split, number in (("train", 0), ("val", 5)):
        shutil.copy(next(Path("out").glob(f"{number}.*")), f"mine/{split}")
    reader = FolderReader("mine", "val", own_classes([*"abcdefghi"]), Conventions(), "label")
    torch.testing.assert_close(reader[0].scan.xyz, seen[5].xyz, atol=2e-3, rtol=0)
    if save is save_pcd:
        monkeypatch.setattr(RapidSeg, "forward", REAL_FORWARD)
        kept = finetune("--data.label_field=label").spec.conventions
        assert kept == reader.conventions and kept.forward == "y" and kept.tilt


def test_a_recorded_drive_merges_sweeps_as_a_dataset_s_drive_does():
    drive = generated(height=2.5)
    save_folder("in", drive.remounted(pose_of(yaw=-90)).scans)
    save_kitti("in/poses.txt", drive.poses @ pose_of(yaw=-90))
    recording = Recording(sorted(Path("in").glob("*.bin")), Path("in"))
    recorded = RecordedDrive(recording, SemanticKittiReader.sensor)
    keys = [4, 1]
    merged = merge_sweeps(
        map(recorded.scan, keys), recorded.relative_poses(keys), [0, 0.3], 0, True
    )
    earlier = moved(np.linalg.inv(drive.poses[4]) @ drive.poses[1], drive.scans[1])[:, :3]
    np.testing.assert_allclose(
        merged.xyz[merged.lag > 0], moved(pose_of(z=0.77), earlier), atol=0.03
    )
