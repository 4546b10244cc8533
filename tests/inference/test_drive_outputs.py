"""The outputs of `label` for a drive: MCAP, maps, and coloured files."""

import os
import signal
import tracemalloc
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("kiss_icp")
import laspy
from drive_files import (
    EPOCH,
    generated,
    matrix_of,
    merge_bags,
    moved,
    pose_of,
    read_mcap,
    read_poses,
    records,
    save_drive,
    save_folder,
    save_kitti,
    xyz_of,
)
from mcap.reader import make_reader
from mcap.writer import Writer
from rosbags import rosbag2
from scan_files import parse_pcd, points_of, save_las, save_pcd, save_ply
from scipy.spatial import KDTree
from trimesh.exchange.ply import load_ply

import ringvox as package
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.inference.live import DriveLabeller
from ringvox.inference.outputs.voxel_map import VoxelMap
from ringvox.inference.show import RecordingScenes, first_recording
from ringvox.io.manifest import MANIFEST
from ringvox.structures import Grid

pytestmark = pytest.mark.usefixtures("seen")

COLOURS = np.array(SEMANTICKITTI.colours)
MOUNT = pose_of(0.9, 0, 1.73, yaw=90)


def read_ply(path):
    with Path(path).open("rb") as file:
        return load_ply(file)["metadata"]["_ply_raw"]["vertex"]["data"]


def unpacked(rgb):
    """Return (N, 3) red, green and blue for (N,) colours that are packed as in a PCD."""
    return np.ascontiguousarray(rgb).view("u1").reshape(-1, 4)[:, 2::-1]


def right_labels(scan):
    """Return the labels that the `seen` fixture's rule gives a scan."""
    return np.where(scan[:, 2].astype("f4") < -1.5, 9, 1)


@pytest.mark.parametrize("name", ["a.bag", "a"])
def test_an_mcap_keeps_every_message_stamp_field_and_transform(name, ringvox, checkpoint):
    drive = generated().remounted(pose_of(yaw=90))
    tf = [
        (t, "odom", "base_link", p @ np.linalg.inv(MOUNT))
        for t, p in zip(drive.times, drive.poses, strict=True)
    ]
    save_drive(name, drive.scans, drive.times, tf=tf, static=[("base_link", "lidar", MOUNT)])
    ringvox("label", checkpoint, name, "--out=out.mcap")
    topics = read_mcap("out.mcap")
    assert set(topics) == {"/tf", "/tf_static", "/top/points", "/top/points/ringvox_classes"}
    for cloud, scan, time in zip(topics["/top/points"], drive.scans, drive.times, strict=True):
        rows, header = records(cloud), cloud.header
        assert (header.stamp.sec, header.stamp.nanosec, header.frame_id) == (
            EPOCH,
            round(time * 1e9),
            "lidar",
        )
        assert np.array_equal(np.column_stack([xyz_of(rows), rows["intensity"]]), scan.astype("f4"))
        assert (
            np.array_equal(rows["label"], right_labels(scan)) and (rows["confidence"] > 0.8).all()
        )
        assert np.array_equal(unpacked(rows["rgb"]), COLOURS[rows["label"]])
    kept = [matrix_of(each.transforms[0]) for each in topics["/tf"] + topics["/tf_static"]]
    np.testing.assert_allclose(kept, [*(row[3] for row in tf), MOUNT], atol=1e-9)
    with rosbag2.Reader("out.mcap") as bag:  # a second implementation of the container
        assert sum(1 for _ in bag.messages()) == 14
        (qos,) = next(
            c for c in bag.connections if c.topic == "/tf_static"
        ).ext.offered_qos_profiles
        assert qos.durability.name == "TRANSIENT_LOCAL"


@pytest.mark.parametrize("name", ["in", "a.bag"])
def test_mcap_voxels_lie_on_their_cloud_and_given_poses_join_the_tf_tree(
    name, ringvox, occupancy_checkpoint
):
    drive = generated().remounted(pose_of(yaw=90))
    save_kitti("p.txt", drive.poses)
    if name == "in":
        save_folder(name, [scan * [100, 100, 100, 1] for scan in drive.scans])
    else:
        save_drive(name, drive.scans, drive.times, static=[("base_link", "lidar", MOUNT)])
    units = "cm" if name == "in" else "m"
    options = "--poses=p.txt", "--sweeps=0", "--forward=-y", f"--units={units}"
    ringvox("label", occupancy_checkpoint, name, *options, "--out=out.mcap")
    topics, topic = read_mcap("out.mcap"), "/points" if name == "in" else "/top/points"
    both = zip(topics[topic], topics[topic + "/occupancy"], topics["/tf"], drive.poses, strict=True)
    for cloud, grid, tf, pose in both:
        assert (grid.header.stamp.nanosec, grid.header.frame_id) == (
            cloud.header.stamp.nanosec,
            "lidar",
        )
        assert KDTree(xyz_of(records(cloud))).query(xyz_of(records(grid)))[0].max() < 0.18
        (transform,) = tf.transforms
        assert transform.child_frame_id == ("lidar" if name == "in" else "base_link")
        np.testing.assert_allclose(
            matrix_of(transform) @ (np.eye(4) if name == "in" else MOUNT), pose, atol=1e-9
        )


def test_estimated_poses_get_a_new_tf_frame_for_each_sensor(ringvox, checkpoint):
    drive = generated(count=2)
    rows = [(t, "odom", "base_link", p) for t, p in zip(drive.times, drive.poses, strict=True)]
    save_drive("front.bag", drive.scans, drive.times, tf=rows)
    save_drive("rear.bag", drive.scans, drive.times, "rear")
    merge_bags("a.bag", ("front.bag", "/front"), ("rear.bag", "/rear"))
    ringvox("label", checkpoint, "a.bag", "--out=a.mcap")
    added = (each.transforms[0] for each in read_mcap("a.mcap")["/tf"])
    parents = {each.child_frame_id: each.header.frame_id for each in added}
    assert set(parents) == {"base_link", "lidar", "rear"} and len(set(parents.values())) == 3


def test_every_topic_is_checked_before_any_is_labelled(ringvox, occupancy_checkpoint, seen):
    save_drive("drive.bag", generated().scans[:2], generated().times[:2])
    save_drive("one.bag", generated().scans[:1], [1])
    merge_bags("a.bag", ("drive.bag", "/points"), ("one.bag", "/whole_map"))
    with pytest.raises(SystemExit, match="give a --topic: /points"):
        ringvox("label", occupancy_checkpoint, "a.bag", "--out=a.mcap", "--sweeps=1")
    assert not seen


def test_an_mcap_without_chunks_is_read_whole(ringvox, checkpoint):
    """`ros2 bag record` writes such a file with the preset fastwrite."""
    save_folder("in", generated(count=12).scans)
    ringvox("label", checkpoint, "in", "--out=a.mcap", "--poses=none")
    with Path("a.mcap").open("rb") as source, Path("b.mcap").open("wb") as file:
        reader, writer = make_reader(source), Writer(file, use_chunking=False)
        writer.start("ros2")
        summary = reader.get_summary()
        schemas = {
            n: writer.register_schema(s.name, s.encoding, s.data)
            for n, s in summary.schemas.items()
        }
        channels = {
            n: writer.register_channel(c.topic, "cdr", schemas[c.schema_id], c.metadata)
            for n, c in summary.channels.items()
        }
        for _, channel, message in reader.iter_messages():
            writer.add_message(channels[channel.id], message.log_time, message.data, 0)
        writer.finish()
    ringvox("label", checkpoint, "b.mcap", "--out=c.mcap", "--poses=none")
    stamps = [
        [c.header.stamp.nanosec for c in read_mcap(n)["/points"]] for n in ("a.mcap", "c.mcap")
    ]
    assert stamps[0] == stamps[1] and len(stamps[1]) == 12


def test_an_mcap_or_map_replaces_only_ringvox_s_own_file_and_only_on_request(ringvox, checkpoint):
    save_folder("in", generated().scans[:2])
    save_ply(Path("mine.ply"), np.zeros(3, [(axis, "f4") for axis in "xyz"]))
    Path("mine.mcap").write_bytes(b"\x89MCAP0\r\n")

    def label(*options):
        ringvox("label", checkpoint, "in", "--out=a.mcap", "--map=in/m.ply", *options)

    label()
    label("--overwrite")
    for options, words in [
        (["--height=2"], "already exists"),
        (["--overwrite", "--out=mine.mcap"], "not as ringvox wrote"),
        (["--overwrite", "--map=mine.ply"], "not as ringvox wrote"),
    ]:
        with pytest.raises(SystemExit, match=words):
            label(*options)
    with pytest.raises(SystemExit, match="is the input"):
        ringvox("label", checkpoint, "a.mcap", "--out=a.mcap", "--overwrite")


@pytest.mark.parametrize("out", ["out", "out.mcap"])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(
    out, ringvox, checkpoint, monkeypatch
):
    def take(self, step, *rest, original=DriveLabeller.take):
        if step.number == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, step, *rest)

    save_folder("in", generated().scans)
    monkeypatch.setattr(DriveLabeller, "take", take)
    with pytest.raises(SystemExit, match="130"):
        ringvox("label", checkpoint, "in", "--out", out, "--map=map.ply")
    left = {path.name for path in Path().rglob("*") if "in" not in path.parts} - {MANIFEST}
    assert left == (
        {"out", "classes.csv", "000000.bin.pcd", "000001.bin.pcd"} if out == "out" else set()
    )


@pytest.mark.parametrize(("name", "read"), [("map.ply", read_ply), ("map.pcd", parse_pcd)])
def test_the_map_has_each_voxel_s_majority_class(name, read, label):
    drive = generated()
    votes = defaultdict(Counter)
    save_folder("in", drive.scans)
    save_kitti("in/poses.txt", drive.poses)
    label("in", "--map", name)
    for scan, pose in zip(drive.scans, drive.relative, strict=True):
        scan = scan[(np.abs(scan[:, :2]) > [2.7, 1.7]).any(1)].astype("f4")
        voxels = np.floor(moved(pose, scan)[:, :3] / 0.2).astype(int)
        for voxel, each in zip(voxels.tolist(), right_labels(scan), strict=True):
            votes[tuple(voxel)][each] += 1
    rows = read(name)
    found = [votes[tuple(voxel)] for voxel in np.floor(xyz_of(rows) / 0.2).astype(int).tolist()]
    assert len(found) == len(votes) and sum(len(each) > 1 for each in found) > 10
    assert rows["label"].tolist() == [max(sorted(each), key=each.get) for each in found]
    np.testing.assert_allclose(
        rows["confidence"], [max(each.values()) / each.total() for each in found], 1e-6
    )


@pytest.mark.parametrize("name", ["map.ply", "map.pcd"])
def test_a_map_may_be_larger_than_any_scan(name, label, refusal, monkeypatch):
    drive = generated()
    save_folder("in", drive.scans)
    save_kitti("in/poses.txt", drive.poses)
    monkeypatch.setattr("ringvox.io.binary.MAX_POINTS", max(map(len, drive.scans)))
    monkeypatch.setattr("ringvox.inference.show._MAX_VOXELS", 3000)
    label("in", "--map", name)
    label("in", "--map", name, "--overwrite")
    assert "Give single scans" in refusal(name)

    with first_recording(Path(name), None) as recording:
        _, scene = next(RecordingScenes(recording).frames())
    whole = xyz_of((read_ply if name == "map.ply" else parse_pcd)(name))
    shown, size = scene.panels[0].xyz, scene.voxel_size
    assert len(shown) <= 3000 and f"voxels of {size:g} m" in scene.title
    distances, nearest = KDTree(shown).query(whole, p=np.inf)
    assert distances.max() < size / 2 and len(set(nearest)) == len(shown)


def test_a_closed_pipe_is_not_reported_as_a_failed_scan(label, monkeypatch, capsys):
    save_folder("in", generated().scans[:2])
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        with pytest.raises(SystemExit, match="pipe was closed"):
            label("in", "--poses=none")
    assert "error" not in capsys.readouterr().err


def test_free_space_outvotes_the_trail_of_a_moving_object():
    voxel_map, grid = VoxelMap(0.2, np.zeros(3)), Grid((100, 100, 10), (-10, -10, -1), 0.2)
    for number in range(20):
        brief = [[39.1, 0.1, 0.1]] if number == 19 else []  # only the last grid covers it
        xyz = np.array([[12.1, 5.1, 0.1], [0.4 * number + 12.1, 0.1, 0.1], *brief])
        voxel_map.add(xyz, np.array([3, 4, 5][: len(xyz)]))
        voxel_map.cover(grid, pose_of(30 if brief else 12))
    centres, labels, _ = voxel_map.voxels()
    assert labels[centres[:, 0] < 19].tolist() == [3] and labels[-1] == 5


def test_scans_of_two_places_give_two_parts_of_the_map(label):
    save_folder("in", generated().scans[:3] + generated(seed=1).scans[:3])
    label("in", "--map=map.ply")
    assert sorted(map(str, Path().glob("map*"))) == ["map.2.ply", "map.ply"]
    np.testing.assert_allclose(read_poses()[3], np.eye(4))
    for name in ("map.2024.ply", "map.ply"):  # only its own stale part goes
        label("in/000000.bin", "in/000001.bin", "--map", name, "--overwrite")
    assert sorted(map(str, Path().glob("map*"))) == ["map.2024.ply", "map.ply"]


def test_finishing_an_interrupted_run_gives_the_whole_map_and_poses(label):
    save_folder("in", generated().scans)
    label("in", "--map=whole.ply")
    poses = Path("out/poses.txt").read_bytes()
    for name in ("poses.txt", "000005.bin.pcd"):
        Path("out", name).unlink()
    label("in", "--map=resumed.ply")
    assert Path("resumed.ply").read_bytes() == Path("whole.ply").read_bytes()
    assert Path("out/poses.txt").read_bytes() == poses


def test_a_live_drive_s_memory_does_not_grow_with_time(occupancy_checkpoint, seen, monkeypatch):
    monkeypatch.setattr("ringvox.inference.outputs.voxel_map._MIN_PENDING_KEYS", 1000)
    drive = package.load(occupancy_checkpoint).drive(map=True)
    scan = generated().scans[0][::16]
    peaks = []
    tracemalloc.start()
    for number in range(60):
        drive.predict(scan, number / 10, np.eye(4))
        seen.clear()
        peaks.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(peaks[40:]) < max(peaks[:20]) + 200_000


def test_copies_can_carry_the_classes_colours(label, scan):
    points = points_of(scan, intensity=(scan.reflectivity * 255).round().numpy())
    save_pcd("a.pcd", points)
    save_pcd("b.pcd", points, "ascii")
    save_pcd("own.pcd", points_of(scan, rgb=np.full(len(scan), 7, "u4")))
    save_ply(Path("a.ply"), points)
    save_las(Path("a.las"), points)
    for _ in range(2):
        label(".", "--colour", "--overwrite")
    for name, field in (("a", "rgb"), ("b", "rgb"), ("own", "ringvox_rgb")):
        rows = parse_pcd(f"out/{name}.pcd")
        assert np.array_equal(unpacked(rows[field]), COLOURS[rows["label"]])
    assert (rows["rgb"] == 7).all()
    las = laspy.read("out/a.las")
    for rows, unit in ((read_ply("out/a.ply"), 1), (las, 257)):
        colours = np.column_stack([rows[name] for name in ("red", "green", "blue")])
        assert np.array_equal(colours, COLOURS[rows["label"]] * unit)
    assert las.evlrs[0].record_data == b"kept" and np.array_equal(
        las.gps_time, laspy.read("a.las").gps_time
    )


def test_a_grid_as_ply_has_a_coloured_point_at_each_voxel(ringvox, occupancy_checkpoint, scan):
    save_pcd("a.pcd", points_of(scan))
    options = "--sweeps=0", "--forward=x", "--grid_format=ply", "--overwrite"
    for _ in range(2):
        ringvox("label", occupancy_checkpoint, "a.pcd", "--out=out", *options)
    rows = read_ply("out/a.pcd.ply")
    assert len(rows) > 1000 and KDTree(scan.xyz).query(xyz_of(rows))[0].max() < 0.18
    assert tuple(rows[["red", "green", "blue"]][0]) == OPENOCCUPANCY.colours[1]


def tree_in(path):
    """Read an MCAP's topics, and for each child frame its parents and its transforms' stamps."""
    topics = read_mcap(path)
    parents, stamps = defaultdict(set), defaultdict(list)
    for message in topics["/tf"] + topics.get("/tf_static", []):
        for each in message.transforms:
            parents[each.child_frame_id].add(each.header.frame_id)
            stamps[each.child_frame_id].append(
                each.header.stamp.sec + each.header.stamp.nanosec / 1e9
            )
    return topics, dict(parents), stamps


@pytest.mark.parametrize("options", [[], ["--poses=/odom"], ["--poses=estimate"]])
def test_an_inverted_input_transform_makes_no_loop_in_tf(options, ringvox, checkpoint, label):
    drive = generated()
    rows = list(zip(drive.times, drive.poses, strict=True))
    tf = [(t, "lidar", "odom", np.linalg.inv(pose)) for t, pose in rows]
    odometry = [(t, "odom", "lidar", pose) for t, pose in rows]
    save_drive("a.bag", drive.scans, drive.times, tf=tf, odometry=odometry)
    ringvox("label", checkpoint, "a.bag", "--out=a.mcap", *options)
    added = {"lidar": {"ringvox_odom"}} if options else {}
    assert tree_in("a.mcap")[1] == {"odom": {"lidar"}} | added


def test_estimated_poses_are_added_to_a_tf_whose_poses_do_not_fit(ringvox, checkpoint, label):
    drive = generated()
    tf = [(t, "odom", "base_link", pose_of(y=9 * t)) for t in drive.times]
    static = [("base_link", "roof", pose_of(z=1)), ("roof", "lidar", pose_of(z=0.73))]
    save_drive("a.bag", drive.scans, drive.times, tf=tf, static=static)
    ringvox("label", checkpoint, "a.bag", "--out=a.mcap")
    topics, parents, stamps = tree_in("a.mcap")
    assert parents["ringvox_odom"] == {"lidar"} and len(stamps["ringvox_odom"]) == 6
    assert [len(message.transforms) for message in topics["/tf_static"]] == [2]
    label("a.mcap", "--poses=/tf")
    np.testing.assert_allclose(read_poses(), drive.relative, atol=0.2)


def test_transforms_are_on_the_scans_clock_and_the_map_in_their_frame(ringvox, checkpoint):
    drive, world = generated(), pose_of(300, 20, yaw=50)
    tf = [(t, "odom", "lidar", world @ p) for t, p in zip(drive.times, drive.poses, strict=True)]
    save_drive("a.bag", drive.scans, drive.times, tf=tf, clock=500 - EPOCH)
    ringvox("label", checkpoint, "a.bag", "--out=a.mcap", "--map=m.ply")
    np.testing.assert_allclose(tree_in("a.mcap")[2]["lidar"], 500 + drive.times, atol=1e-5)
    ringvox("label", checkpoint, "a.bag", "--out=b.mcap", "--poses=estimate")
    np.testing.assert_allclose(tree_in("b.mcap")[2]["lidar"], 500 + drive.times, atol=1e-5)
    far = drive.scans[3][np.linalg.norm(drive.scans[3][:, :2], axis=1) > 4]
    placed = moved(world @ drive.poses[3], far)[:, :3]
    assert KDTree(xyz_of(read_ply("m.ply"))).query(placed)[0].max() < 0.18


def test_an_mcap_has_the_classes_colours_in_rgb(ringvox, checkpoint, scan):
    save_pcd("a.pcd", points_of(scan, rgb=np.full(len(scan), 7, "u4")))
    ringvox("label", checkpoint, "a.pcd", "--out=a.mcap")
    rows = records(read_mcap("a.mcap")["/points"][0])
    assert np.array_equal(unpacked(rows["rgb"]), COLOURS[rows["label"]])
    assert (rows["input_rgb"] == 7).all()


def test_start_end_and_every_choose_the_scans_of_a_drive(label, seen):
    drive = generated(count=12)
    save_folder("in", drive.scans)
    with pytest.raises(SystemExit, match="no times"):
        label("in", "--end=1")
    np.savetxt("in/times.txt", 50 + drive.times)
    save_kitti("in/poses.txt", drive.poses)
    label("in", "--start=0.2", "--end=0.8", "--every=3")
    assert [path.name[:6] for path in sorted(Path("out").glob("*.pcd"))] == [
        "000002",
        "000005",
        "000008",
    ]
    np.testing.assert_allclose(
        read_poses(), np.linalg.inv(drive.poses[2]) @ drive.poses[2:9:3], atol=1e-6
    )
    assert len(seen) == 3
