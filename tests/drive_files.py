"""Generated drives with their true poses, saved as folders and bags; and a reader of MCAP."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from ringvox.datasets.street import Street

EPOCH = 1_700_000_000
TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))  # of a PointField


def pose_of(x=0.0, y=0.0, z=0.0, yaw=0.0, pitch=0.0, roll=0.0):
    """Build a (4, 4) pose from metres and degrees."""
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("ZYX", [yaw, pitch, roll], degrees=True).as_matrix()
    pose[:3, 3] = x, y, z
    return pose


def moved(pose, points):
    """Move the x, y and z of (N, 3 or more) rows by a pose, and keep their other columns."""
    return np.column_stack([points[:, :3] @ pose[:3, :3].T + pose[:3, 3], points[:, 3:]])


class Drive(NamedTuple):
    """A simulated drive, with its true poses and labels."""

    scans: list  # (N, 4) each: x, y, z and reflectivity
    poses: np.ndarray  # of the sensor in the street
    times: np.ndarray
    ids: list  # (N,) each: SemanticKITTI's raw label ids

    @property
    def relative(self):
        """The poses in the first scan's frame."""
        return np.linalg.inv(self.poses[0]) @ self.poses

    def remounted(self, rotation):
        """Return the drive as a sensor records it that is turned by a (4, 4) rotation."""
        scans = [moved(np.linalg.inv(rotation), scan) for scan in self.scans]
        return self._replace(scans=scans, poses=self.poses @ rotation)


@cache
def generated(count=6, period=0.1, height=1.73, seed=0):
    """Simulate `count` scans of a 32-beam sensor along a street, `period` seconds apart."""
    street = Street(np.random.default_rng(seed))
    times = np.arange(count) * period
    poses = np.array([street.vehicle_pose(time) @ pose_of(z=height) for time in times])
    scans = [street.scan(pose, np.linspace(8, -25, 32), 256) for pose in poses]
    rows = [np.column_stack([scan.xyz, scan.reflectivity]) for scan in scans]
    return Drive(rows, poses, times, [scan.kitti_ids for scan in scans])


def save_folder(folder, scans, name="{:06d}.bin"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, scan in enumerate(scans):
        scan.astype("<f4").tofile(Path(folder, name.format(number)))


def save_kitti(path, poses):
    np.savetxt(path, np.asarray(poses)[:, :3].reshape(-1, 12))


def tum_rows(times, poses):
    poses = np.asarray(poses)
    return np.column_stack(
        [times, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]
    )


def read_poses(path="out/poses.txt"):
    rows = np.loadtxt(path, ndmin=2).reshape(-1, 3, 4)
    return np.concatenate([rows, np.tile([[[0, 0, 0, 1]]], (len(rows), 1, 1))], 1)


def save_drive(path, scans, times, frame="lidar", tf=(), static=(), odometry=(), clock=0):
    """Save scans as a bag: ROS 1 for a .bag, and otherwise ROS 2.

    `tf` and `odometry` have rows of (time, parent, child, pose), and `static` of the last three.
    The scans' stamps are `clock` seconds ahead of the recorder's times.
    """
    is_ros1 = str(path).endswith(".bag")
    messages = []
    store = typestore(is_ros1)

    def new(kind, *values):
        return store.types[kind.replace("/", "/msg/")](*values)

    def header(time, frame_id):
        stamp = divmod(EPOCH * 10**9 + round(time * 1e9), 10**9)
        sequence = [0] if is_ros1 else []
        return new("std_msgs/Header", *sequence, new("builtin_interfaces/Time", *stamp), frame_id)

    def parts(pose, kind):
        rotation = new("geometry_msgs/Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())
        return new(kind, *pose[:3, 3]), rotation

    for topic, rows in (("/tf_static", [(times[0], *row) for row in static]), ("/tf", tf)):
        for time, parent, child, pose in rows:
            motion = new("geometry_msgs/Transform", *parts(pose, "geometry_msgs/Vector3"))
            stamped = new("geometry_msgs/TransformStamped", header(time, parent), child, motion)
            messages.append((time, topic, new("tf2_msgs/TFMessage", [stamped])))
    for time, parent, child, pose in odometry:
        place = new("geometry_msgs/Pose", *parts(pose, "geometry_msgs/Point"))
        covariance = np.zeros(36)
        twist = new("geometry_msgs/Twist", *[new("geometry_msgs/Vector3", 0, 0, 0)] * 2)
        both = (
            new("geometry_msgs/PoseWithCovariance", place, covariance),
            new("geometry_msgs/TwistWithCovariance", twist, covariance),
        )
        messages.append(
            (time, "/odom", new("nav_msgs/Odometry", header(time, parent), child, *both))
        )
    for time, scan in zip(times, scans, strict=True):
        names = ["x", "y", "z", "intensity", "ring"][: scan.shape[1]]
        fields = [new("sensor_msgs/PointField", name, 4 * n, 7, 1) for n, name in enumerate(names)]
        data = np.ascontiguousarray(scan, "<f4").view("u1").ravel()
        layout = 1, len(scan), fields, False, 4 * len(names), len(data), data, True
        cloud = new("sensor_msgs/PointCloud2", header(time + clock, frame), *layout)
        messages.append((time, "/top/points", cloud))
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=8) as bag:
        connect = cache(lambda topic, kind: bag.add_connection(topic, kind, typestore=store))
        for time, topic, message in sorted(messages, key=lambda each: each[0]):
            raw = serialize(message, message.__msgtype__)
            bag.write(connect(topic, message.__msgtype__), EPOCH * 10**9 + round(time * 1e9), raw)


def merge_bags(path, *sources, logged=lambda time, is_scan: time):
    """Merge ROS 1 bags, each given with a new topic for its scans. `logged` maps each message's
    recorder time, in seconds, to a new one."""
    messages = []
    for source, topic in sources:
        with rosbag1.Reader(source) as bag:
            for connection, time, raw in bag.messages():
                time = logged((time - EPOCH * 10**9) / 1e9, connection.topic == "/top/points")
                name = connection.topic.replace("/top/points", topic)
                messages.append(
                    (EPOCH * 10**9 + round(time * 1e9), name, connection.msgtype, bytes(raw))
                )
    with rosbag1.Writer(path) as bag:
        store = typestore(True)
        connect = cache(lambda topic, kind: bag.add_connection(topic, kind, typestore=store))
        for time, topic, kind, raw in sorted(messages):
            bag.write(connect(topic, kind), time, raw)


@cache
def typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if "tf2_msgs/msg/TFMessage" not in store.types:
        store.register(
            get_types_from_msg(
                "geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"
            )
        )
    return store


def read_mcap(path):
    """Return an MCAP's messages by topic, decoded from its own schemas by Foxglove's library."""
    topics = defaultdict(list)
    with Path(path).open("rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        for _, channel, _, message in reader.iter_decoded_messages():
            topics[channel.topic].append(message)
    return dict(topics)


def records(cloud):
    """Convert a PointCloud2 to a structured array."""
    layout = {
        "names": [field.name for field in cloud.fields],
        "formats": [TYPES[field.datatype] for field in cloud.fields],
        "offsets": [field.offset for field in cloud.fields],
        "itemsize": cloud.point_step,
    }
    return np.frombuffer(bytes(cloud.data), layout, cloud.width * cloud.height)


def xyz_of(rows):
    return np.column_stack([rows[axis] for axis in "xyz"]).astype(float)


def matrix_of(transform):
    """Convert a TransformStamped to a (4, 4) pose."""
    place, q = transform.transform.translation, transform.transform.rotation
    pose = pose_of(place.x, place.y, place.z)
    pose[:3, :3] = Rotation.from_quat([q.x, q.y, q.z, q.w]).as_matrix()
    return pose
