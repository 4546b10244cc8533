"""Bags that are compressed, loosely defined or damaged."""

from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pypcd4")
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scan_files import parse_pcd, points_of, save_bag


@pytest.fixture
def points(scan):
    return points_of(scan)[:1000]


def copies():
    """Parse every labelled copy under out/, in order."""
    return [parse_pcd(path) for path in sorted(Path("out").rglob("*.pcd"))]


@pytest.mark.parametrize("mode", ["FILE", "MESSAGE"])
def test_a_compressed_bag_is_read_from_its_folder_and_not_from_its_file(
    mode, points, label, refusal, predictor
):
    def compress(writer):
        writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)

    Path("in").mkdir()
    save_bag(Path("in/drive"), points, prepare=compress)
    assert "Give its bag's folder" in refusal(next(Path("in/drive").glob("drive*")))
    label("in")
    (copy,) = copies()
    assert np.array_equal(copy["label"], predictor(points))


def test_other_scans_inside_a_bag_s_folder_are_labelled_too(
    points, ringvox, checkpoint, monkeypatch
):
    save_bag(Path("drive"), points)
    np.save("drive/beside.npy", points)
    save_bag(Path("drive/beside.bag"), points)
    monkeypatch.chdir("drive")
    ringvox("label", checkpoint, ".", "--out=../out")
    assert [path.name for path in sorted(Path("../out").iterdir())] == [
        "beside.bag",
        "beside.npy.pcd",
        "classes.csv",
        "drive",
        "ringvox-manifest.jsonl",
    ]


def test_an_undefined_message_type_on_another_topic_is_ignored(points, label):
    def add_packets(writer):
        opened = writer.open

        def open_and_add():
            opened()
            writer.write(
                writer.add_connection("/raw", "maker/msg/Scan", msgdef=" ", md5sum="0" * 32),
                1,
                b"?",
            )

        writer.open = open_and_add

    save_bag(Path("a.bag"), points, prepare=add_packets)
    label("a.bag")
    assert len(copies()) == 1


def test_64_bit_and_boolean_fields_are_copied_unchanged(scan, label):
    stamps = np.arange(len(scan), dtype="u8") + 2**60
    points = points_of(scan, t=stamps, lag=-stamps.astype("i8"), ok=stamps % 2 == 0)
    save_bag(Path("a.bag"), points)
    label("a.bag")
    (copy,) = copies()
    assert all(np.array_equal(copy[name], points[name]) for name in points.dtype.names)


@pytest.mark.parametrize("package", ["livox_ros_driver", "livox_ros_driver2"])
def test_livox_custom_messages_are_labelled(package, points, label):
    ros1 = package == "livox_ros_driver"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    kind = f"{package}/msg/Custom"
    point = (
        "uint32 offset_time,float32 x,float32 y,float32 z,uint8 reflectivity,uint8 tag,uint8 line"
    )
    whole = "std_msgs/Header header,uint64 timebase,uint32 point_num,uint8 lidar_id,uint8[3] rsvd,"
    for name, fields in (("Point", point), ("Msg", whole + "CustomPoint[] points")):
        store.register(get_types_from_msg(fields.replace(",", "\n"), kind + name))
    types = store.types
    rows = [
        types[kind + "Point"](n, x, y, z, int(255 * i), 16, n % 6)
        for n, (x, y, z, i) in enumerate(points)
    ]
    sequence = [0] if ros1 else []  # only ROS 1's header has a sequence number
    header = types["std_msgs/msg/Header"](*sequence, types["builtin_interfaces/msg/Time"](1, 5), "")
    message = types[kind + "Msg"](header, 9, len(rows), 1, np.zeros(3, "u1"), rows)
    with rosbag1.Writer("a.bag") if ros1 else rosbag2.Writer("a", version=8) as bag:
        raw = (store.serialize_ros1 if ros1 else store.serialize_cdr)(message, kind + "Msg")
        bag.write(bag.add_connection("/livox/lidar", kind + "Msg", typestore=store), 1, raw)
    label(".")
    (copy,) = copies()
    assert np.array_equal(copy["y"], points["y"]) and copy["label"].all()
    assert copy["offset_time"].tolist() == list(range(1000)) and (copy["tag"] == 16).all()


@pytest.mark.parametrize("name", ["a.bag", "a"])
def test_the_other_scans_are_labelled_when_one_message_is_damaged(name, points, refusal):
    save_bag(Path(name), points, messages=4, damage=lambda n, raw: raw[:300] if n == 1 else raw)
    assert f"{name}, message 1 of /lidar/points is damaged" in refusal(name)
    assert [path.name[:6] for path in sorted(Path("out").rglob("*.pcd"))] == [
        "000000",
        "000002",
        "000003",
    ]


def test_the_other_scans_are_labelled_when_one_chunk_is_damaged(points, refusal):
    def chunked(writer):
        writer.set_compression(rosbag1.Writer.CompressionFormat.BZ2)
        writer.chunk_threshold = 1

    save_bag(Path("a.bag"), points, messages=5, prepare=chunked)
    parts = Path("a.bag").read_bytes().split(b"BZh9")
    Path("a.bag").write_bytes(b"BZh9".join(parts[:3]) + b"junk" + b"BZh9".join(parts[3:]))
    assert "cannot be reached" in refusal("a.bag") and len(copies()) == 4


def test_the_error_for_an_unreadable_bag_names_the_tool_or_file_that_helps(points, label, refusal):
    save_bag(Path("a.bag"), points)
    content = Path("a.bag").read_bytes()
    start = content.index(b"index_pos=") + len(b"index_pos=")
    Path("a.bag").write_bytes(content[:start] + bytes(8) + content[start + 8 :])
    assert "rosbag reindex" in refusal("a.bag")

    def mcap(writer):
        writer.__init__(writer.path, version=8, storage_plugin=rosbag2.StoragePlugin.MCAP)

    save_bag(Path("b"), points, prepare=mcap)
    content = Path("b/b.mcap").read_bytes()
    Path("open.mcap").write_bytes(content[:-100])
    assert "mcap recover" in refusal("open.mcap")
    Path("one.mcap").write_bytes(content.replace(b"ros2", b"ros1", 1))
    assert "a ROS 1 .bag" in refusal("one.mcap")
    listing = Path("b/metadata.yaml")
    listing.write_text(listing.read_text().replace("identifier: mcap", "identifier: ''"))
    assert "Give the .mcap" in refusal("b")
    label("b/b.mcap")
    assert len(copies()) == 1
