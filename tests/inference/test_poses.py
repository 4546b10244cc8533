"""Where a drive's poses come from, and where it breaks."""

from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("kiss_icp")
from drive_files import (
    EPOCH,
    generated,
    merge_bags,
    moved,
    pose_of,
    read_poses,
    save_drive,
    save_folder,
    save_kitti,
    tum_rows,
)

from ringvox.drives.recording import Recording, group_files
from ringvox.drives.sweeps import PoseStamper
from ringvox.drives.tf import Trajectory
from ringvox.io.pose_files import read_rows

pytestmark = pytest.mark.usefixtures("seen")

MOUNT = pose_of(0.9, 0.1, 1.73)
FAR = pose_of(4000, -900, 30, yaw=70)


def error_at_end(truth):
    """Return the distance in metres from the last pose that was written to the true one."""
    return np.linalg.norm(read_poses()[-1, :3, 3] - truth[-1][:3, 3])


@pytest.mark.parametrize("name", ["in", "in.bag"])
def test_missing_poses_are_estimated(name, label, capsys):
    drive = generated(count=12)
    if name == "in":
        save_folder(name, drive.scans, "scan_{}.bin")  # so 10 sorts before 2
    else:
        save_drive(name, drive.scans, drive.times)
    label(name)
    assert "kiss-icp" in capsys.readouterr().out
    assert np.linalg.norm(drive.relative[-1, :3, 3]) > 6 and error_at_end(drive.relative) < 0.3


def test_odometry_on_a_real_drive_ends_near_the_true_position(label, real_data):
    if not (real_data / "drive").is_dir():
        pytest.skip("there is no real drive")
    label(real_data / "drive")
    assert error_at_end(read_poses(real_data / "drive/lidar_poses.txt")) < 0.3


def test_scans_of_different_places_are_not_a_drive(label, capsys):
    save_folder("in", [generated(1, seed=seed).scans[0] for seed in range(1, 7)])
    label("in")
    assert "not a drive" in capsys.readouterr().out and not Path("out/poses.txt").exists()
    with pytest.raises(SystemExit, match="not a drive"):
        label("in/000000.bin", "in/000001.bin", "--map=map.ply", "--overwrite")


@pytest.mark.parametrize("form", ["kitti", "spreadsheet", "tum", "tum by line", "camera"])
def test_kitti_and_tum_pose_files_give_the_true_poses(form, label):
    drive = generated()
    path = Path("p.txt")
    save_folder("in", drive.scans)
    poses = FAR @ drive.poses
    if form == "camera":
        camera_from_lidar = pose_of(0.1, -0.1, -0.3, 90, -90)
        save_kitti(path, camera_from_lidar @ drive.relative @ np.linalg.inv(camera_from_lidar))
        with pytest.raises(SystemExit, match="a camera's"):
            label("in", "--poses", path)
        Path("calib.txt").write_text(f"Tr: {' '.join(map(str, camera_from_lidar[:3].flat))}")
    elif form == "tum":  # at another rate, in nanoseconds
        other = generated(count=9, period=0.07)
        np.savetxt("in/times.txt", EPOCH + drive.times)
        np.savetxt(path, tum_rows((EPOCH + other.times) * 1e9, FAR @ other.poses), header="TUM")
    elif form == "tum by line":
        np.savetxt(path, tum_rows(50 + 2 * drive.times, poses))
    else:
        save_kitti(path, poses)
    if form == "spreadsheet":
        text = "a,b,c\n" + path.read_text().replace(" ", ",") + "\n"
        path.write_text(text, "utf-8-sig", newline="\r\n")
    label("in", "--poses", path)
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)


def test_a_kitti_sequence_s_poses_and_times_are_found(label, kitti_root):
    from ringvox.datasets import SemanticKittiReader

    label(kitti_root / "sequences/08/velodyne")
    truth = SemanticKittiReader(kitti_root).drive.relative_poses([f"08/00000{n}" for n in range(3)])
    np.testing.assert_allclose(read_poses(), truth, atol=1e-6)
    np.testing.assert_allclose(np.loadtxt("out/times.txt"), [0, 0.7, 1.4])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 0 0 0 0 1 0 0 0 0 1 0\n" * 5, "5 lines, and in has 6 scans"),
        ("1 2 3\n" * 6, "3 numbers a line"),
        ("1 0 0 0 1 0 0 0 1 5 5 5\n" * 6, "does not hold rotations"),
        ("1 0 0 0 0 0 0 1\n1 0 0 0 0 x 0 1", "line 2"),
        ("", "no lines"),
    ],
)
def test_a_malformed_pose_file_is_refused_with_its_fault(text, words, label):
    save_folder("in", generated().scans)
    Path("p.txt").write_text(text)
    with pytest.raises(SystemExit, match=rf"p\.txt.*{words}"):
        label("in", "--poses=p.txt")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "kind", "clock"), [("a.bag", "tf", 0), ("a", "odometry", 0), ("a", "tf", 500 - EPOCH)]
)
def test_a_bag_s_poses_are_interpolated(name, kind, clock, label, capsys):
    drive, other = generated(), generated(count=9, period=0.07)
    rows = [
        (t, "odom", "base_link", FAR @ p @ np.linalg.inv(MOUNT))
        for t, p in zip(other.times, other.poses, strict=True)
    ]
    static = [("base_link", "roof", pose_of(z=1.5)), ("roof", "lidar", pose_of(0.9, 0.1, 0.23))]
    save_drive(name, drive.scans, drive.times, static=static, clock=clock, **{kind: rows[1:]})
    label(name)
    assert f"Poses come from {'/tf' if kind == 'tf' else '/odom'}" in capsys.readouterr().out
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)
    with pytest.raises(SystemExit, match="Give one of: /tf_static, "):
        label(name, "--poses=/gps")


def test_odometry_of_a_frame_that_is_not_the_sensor_s_is_not_trusted(label, capsys):
    drive = generated(count=12)
    rows = [(t, "odom", "base_link", p) for t, p in zip(drive.times, drive.poses, strict=True)]
    turned = drive.remounted(pose_of(yaw=90))
    save_drive("a.bag", turned.scans, drive.times, odometry=rows)
    label("a.bag")
    assert "do not fit" in capsys.readouterr().out and error_at_end(turned.relative) < 0.3


@pytest.mark.parametrize(
    ("name", "world"), [("a.bag", FAR), ("in", FAR), ("in", pose_of(8, 1, -1.73))]
)
def test_scans_in_a_map_s_frame_are_brought_back(name, world, label, seen):
    drive = generated(count=12)
    scans = [moved(world @ pose, scan) for pose, scan in zip(drive.poses, drive.scans, strict=True)]
    if name == "in":
        save_folder(name, scans)
        save_kitti("in/poses.txt", world @ drive.poses)
    else:
        rows = [
            (t, "map", "base_link", world @ p @ np.linalg.inv(MOUNT))
            for t, p in zip(drive.times, drive.poses, strict=True)
        ]
        save_drive(name, scans, drive.times, "map", rows, [("base_link", "velodyne", MOUNT)])
    label(name)
    for given, scan in zip(seen, drive.scans, strict=True):
        np.testing.assert_allclose(given.xyz, scan[:, :3], atol=2e-3)


def test_interpolation_follows_the_shortest_rotation_and_does_not_bridge_a_silence():
    times = [0, 0.1, 0.2, 0.3, 9, 9.1]
    trajectory = Trajectory(tum_rows(times, [pose_of(10 * t, yaw=175 + 100 * t) for t in times]))
    poses = trajectory.at(np.array([0.075, 4, 10, 9]))
    np.testing.assert_allclose(poses[0], pose_of(0.75, yaw=182.5), atol=1e-9)
    assert np.isnan(poses[:, 0, 0]).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("time", "timed", "cause"),
    [(0.6, True, ""), (3, True, "gap"), (3, False, ""), (-1, True, "back")],
)
def test_only_known_times_break_a_drive(time, timed, cause):
    stamper = PoseStamper(timed)
    first = stamper.add(0, pose_of())
    second = stamper.add(time, pose_of(30))
    assert (first.segment == second.segment) == (not cause)
    assert cause in second.break_cause


def test_a_user_s_poses_in_the_output_folder_are_never_replaced(label, capsys):
    drive = generated()
    save_folder("in", drive.scans)
    Path("out").mkdir()
    save_kitti("out/poses.txt", drive.poses)
    label("in", "--overwrite")
    assert "keeps the other poses" in capsys.readouterr().out
    np.testing.assert_allclose(read_poses(), drive.poses)


@pytest.mark.parametrize("world", ["camera_init", "odom_lidar"])
def test_scans_in_a_map_s_frame_are_detected_under_any_frame_id(world, label, seen):
    drive = generated(count=12)
    scans = [moved(pose, scan) for pose, scan in zip(drive.relative, drive.scans, strict=True)]
    rows = [(t, world, "body", p) for t, p in zip(drive.times, drive.relative, strict=True)]
    save_drive("a.bag", scans, drive.times, world, rows)
    save_drive(
        "b.bag", drive.scans, drive.times, "head", [(t, "head", "tag", p) for t, _, _, p in rows]
    )
    for name in ("a.bag", "b.bag"):  # in the second, something else moves in the sensor's frame
        label(name)
        np.testing.assert_allclose(seen[-1].xyz, drive.scans[-1][:, :3], atol=2e-3)
        assert error_at_end(drive.relative) < 0.3


@pytest.mark.parametrize("fault", ["identities", "frame numbers", "rounded times", "short times"])
def test_implausible_poses_and_times_in_files_are_ignored(fault, label):
    drive = generated(count=12)
    options = ["--poses=p.txt"]
    save_folder("in", drive.scans, "run1.{:06d}.bin")
    stamps = np.arange(12) if fault == "frame numbers" else np.full(12, 1.7e9)
    np.savetxt("p.txt", tum_rows(stamps, drive.poses))
    if fault != "rounded times":
        np.savetxt("in/times.txt", drive.times[: 11 if fault == "short times" else 12])
    if fault == "identities":
        save_kitti("in/poses.txt", [np.eye(4)] * 12)
        options = []
    label("in", *options)
    assert error_at_end(drive.relative) < 0.3
    assert Path("out/times.txt").exists() != fault.endswith("times")


@pytest.mark.parametrize(
    "text", ["time (s),x (m)\n1.5, -2\n", "%t x\n1.5\t-2", "1,5;-2", "1,5 -2,0", '"1.5","-2"']
)
def test_rows_are_read_with_any_heading_separator_or_decimal_mark(text):
    Path("a.txt").write_text(text)
    assert read_rows(Path("a.txt")).tolist() == [[1.5, -2]]


def test_an_empty_scan_gets_no_pose_and_odometry_continues(label):
    drive = generated()
    scans = list(drive.scans)
    scans[3] = scans[3][:0]
    save_drive("a.bag", scans, drive.times)
    label("a.bag")
    assert np.isnan(read_poses()[:, 0, 0]).tolist() == [n == 3 for n in range(6)]
    assert error_at_end(drive.relative) < 0.3


def test_each_drive_s_poses_are_written_and_removed_with_its_copies(label):
    for name, count in (("mon.bag", 3), ("tue.bag", 2)):
        save_drive(name, generated().scans[:count], generated().times[:count])
        label(name, "--overwrite")
    assert len(read_poses("out/mon.bag/top_points/poses.txt")) == 3 and len(read_poses()) == 2
    label("tue.bag", "--overwrite", "--poses=none")
    assert sorted(map(str, Path("out").rglob("*.txt"))) == [
        f"out/mon.bag/top_points/{name}.txt" for name in ("poses", "times")
    ]


@pytest.mark.parametrize("kind", ["tf", "odometry"])
def test_stationary_poses_for_moving_scans_are_replaced_by_estimates(kind, label, capsys):
    drive = generated(count=12)
    rows = [(t, "world", "imu", pose_of(yaw=t)) for t in drive.times]
    save_drive("a.bag", drive.scans, drive.times, static=[("imu", "lidar", MOUNT)], **{kind: rows})
    label("a.bag")
    assert "do not fit" in capsys.readouterr().out and error_at_end(drive.relative) < 0.3


def test_a_sensor_s_clock_may_be_off_by_less_than_the_bag_s_length(label, capsys):
    drive = generated()
    rows = [(t, "odom", "lidar", p) for t, p in zip(drive.times, drive.poses, strict=True)]
    rows += [(t, "odom", "lidar", drive.poses[-1] @ pose_of(t)) for t in np.arange(1, 50, 0.5)]
    save_drive("a.bag", drive.scans, drive.times, tf=rows, clock=37)
    label("a.bag")
    assert "-37.0 s" in capsys.readouterr().out
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)


@pytest.mark.parametrize(
    "logged",
    [
        lambda time, is_scan: 5000 + 2 * time,  # played at half speed, and recorded again
        lambda time, is_scan: 5000 + time / 100 + 30 * is_scan,  # converted a topic at a time
        lambda time, is_scan: 5000 + time / 100 - 30 * is_scan,
    ],
)
def test_matching_stamps_are_used_whatever_the_recorder_s_times(logged, label):
    drive = generated(count=3)
    rows = [(t, "odom", "lidar", p) for t, p in zip(drive.times, drive.poses, strict=True)]
    rows += [(t, "odom", "lidar", drive.poses[-1] @ pose_of(t)) for t in np.arange(1, 100, 0.5)]
    save_drive("live.bag", drive.scans, drive.times, tf=rows)
    merge_bags("a.bag", ("live.bag", "/points"), logged=logged)
    label("a.bag")
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)


def test_sensors_that_share_a_topic_never_get_each_other_s_poses(label, refusal, capsys):
    drive = generated(count=12)
    save_drive("front.bag", drive.scans, drive.times)
    for name, times in (("mixed", drive.times + 0.05), ("late", [2])):
        save_drive(f"{name}_rear.bag", drive.scans[: len(times)], times, "rear")
        merge_bags(f"{name}.bag", ("front.bag", "/points"), (f"{name}_rear.bag", "/points"))
    label("mixed.bag")
    assert "frames lidar and rear" in capsys.readouterr().out and not Path("out/poses.txt").exists()
    assert "message 12 of /points is in the frame 'rear'" in refusal("late.bag")
    label("late.bag", "--poses=none", "--overwrite")


def test_scans_that_odometry_shows_in_a_map_s_frame_are_not_registered(label):
    drive = generated(count=2)
    rows = [(t, "camera_init", "body", p) for t, p in zip(drive.times, drive.poses, strict=True)]
    scans = [moved(pose, scan) for pose, scan in zip(drive.poses, drive.scans, strict=True)]
    save_drive("a.bag", scans, drive.times, "camera_init", odometry=rows)
    with pytest.raises(SystemExit, match="in a map's frame"):
        label("a.bag", "--poses=estimate")


@pytest.mark.parametrize(
    ("form", "drives"),
    [
        ("lidar{side}_{n:06d}", 2),
        ("{n:06d}_lidar{side}", 2),
        ("os1_lidar_{side}_scan_{n}", 2),
        ("scan_{each}", 1),
        ("scan_{each}_1700000000.{each:03d}", 1),
        ("170000000{side}_{n:09d}", 1),
        ("2023-11-14T2{side}-00-00.{n:03d}", 1),
    ],
)
def test_files_are_split_by_a_sensor_s_number_but_not_by_a_counter(form, drives):
    names = [form.format(side=each // 120, n=each % 120, each=each) for each in range(240)]
    groups = group_files(Path(f"{name}.bin") for name in sorted(names))
    assert len(groups) == drives and [path.stem for group in groups for path in group] == names


@pytest.mark.parametrize(
    ("names", "times"),
    [
        ("20231114221359.900 20231114221400.000 20231114221400.100", ""),
        ("a_20231114_221359_900 a_20231114_221400_000 a_20231114_221400_100", ""),
        ("2023-11-14-22-13-59.9 2023-11-14-22-14-00.0 2023-11-14-22-14-00.1", ""),
        ("0 1 2", "991587364520 991687364520 991787364520"),
        ("0 1 2", "5000 5100 5200"),
        ("0 1 2", "0.5 100.5 200.5"),
        ("0 1 2", "2011-09-26T13:02:25.9 2011-09-26T13:02:26.0 2011-09-26T13:02:26.1"),
        ("1700000039.900000007 1700000040.7 1700000040.100000007", ""),
        ("c_1700000039_900000000 c_1700000040_000000000 c_1700000040_100000000", ""),
    ],
)
def test_times_are_read_from_dates_and_stamps_in_any_unit(names, times):
    Path("times.txt").write_text(times.replace(" ", "\n"))
    seconds = Recording(*group_files(Path(f"{name}.bin") for name in names.split()), Path()).times
    np.testing.assert_allclose(np.diff(seconds), 0.1, atol=1e-6)
    assert times or seconds[1] == pytest.approx(EPOCH + 40, abs=1e-3)


@pytest.mark.parametrize(
    "form", ["npy", "frames", "stamps", "two parts", "w first", "seven", "imu"]
)
def test_other_layouts_of_pose_files_give_the_true_poses(form, label):
    drive = generated()
    name = "cloud_1700000000_{}00000000.bin" if form == "two parts" else "{}.bin"
    save_folder("in", drive.scans, name)
    rows = tum_rows(drive.times, FAR @ drive.poses)
    stamps = EPOCH * 1e9 + drive.times * 1e9
    two_parts = np.column_stack([np.full(6, EPOCH), np.arange(6) * 1e8, rows[:, 1:]])
    matrices = (FAR @ drive.poses)[:, :3].reshape(-1, 12)
    w_first = rows[:, [1, 2, 3, 7, 4, 5, 6]]
    imu = FAR @ drive.poses @ np.linalg.inv(pose_of(0.8, 0.3, -0.8, yaw=90, roll=180))
    columns = {
        "frames": np.column_stack([np.arange(7), [*matrices, matrices[0]]]),
        "stamps": np.column_stack([stamps, matrices]),
        "two parts": np.delete(two_parts, 3, axis=0),
        "w first": np.column_stack([stamps, w_first, np.zeros((6, 9))]),
        "seven": w_first,
        "imu": imu[:, :3].reshape(-1, 12),
    }
    if form == "npy":
        np.save(path := "p.npy", FAR @ drive.poses)
    else:
        np.savetxt(path := "p.txt", columns[form])
    options = []
    if form == "imu":
        with pytest.raises(SystemExit, match="--extrinsic"):
            label("in", "--poses", path)
        options = ["--extrinsic", 0.8, 0.3, -0.8, 180, 0, 90]
    label("in", "--poses", path, *options)
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)


def test_a_split_bag_is_one_drive_and_another_day_s_is_not(label):
    drive = generated()
    Path("in").mkdir()
    for name, own, day in (("a_0", slice(3), 0), ("a_1", slice(3, 6), 0), ("a_2", slice(3), 1e5)):
        times = drive.times[own] + day
        poses = drive.poses[own] @ np.linalg.inv(MOUNT)
        tf = [(t, "odom", "base_link", pose) for t, pose in zip(times, poses, strict=True)]
        static = [] if name == "a_1" else [("base_link", "lidar", MOUNT)]
        save_drive(f"in/{name}.bag", drive.scans[own], times, tf=tf, static=static)
    assert [len(group) for group in group_files(Path("in").iterdir())] == [2, 1]
    label("in/a_0.bag", "in/a_1.bag")
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)
    np.testing.assert_allclose(read_poses("out/a_1.bag/top_points/poses.txt"), read_poses()[3:])


def test_stamps_in_names_are_not_frame_numbers_and_poses_pair_with_copies(label, capsys):
    drive = generated()
    save_folder("in", drive.scans, "1700000000.{}00.bin")
    save_kitti("in/poses.txt", [*drive.poses, drive.poses[0]])
    Path("in/1700000000.200.bin").write_bytes(b"cut")
    with pytest.raises(SystemExit, match="1 of the 6"):
        label("in")
    assert "7 lines" in capsys.readouterr().out
    np.testing.assert_allclose(read_poses(), np.delete(drive.relative, 2, 0), atol=0.1)


def test_an_extrinsic_needs_no_link_in_tf(label):
    drive = generated()
    poses = drive.poses @ np.linalg.inv(pose_of(0.9, 0, 1.73, yaw=90))
    tf = [(t, "odom", "base_link", pose) for t, pose in zip(drive.times, poses, strict=True)]
    save_drive("a.bag", drive.scans, drive.times, tf=tf)
    label("a.bag", "--extrinsic", 0.9, 0, 1.73, 0, 0, 90)
    np.testing.assert_allclose(read_poses(), drive.relative, atol=2e-3)
