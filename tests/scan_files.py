"""Writes a structured array of points in each format, as other programs would."""

import laspy
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from pypcd4 import Encoding, PointCloud
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

PLY_TYPES = {"f4": "float", "f8": "double", "u1": "uchar", "u2": "ushort"}
ROS_TYPES = {"u1": 2, "u2": 4, "f4": 7, "f8": 8}


def points_of(scan, **changes):
    columns = dict(zip("xyz", scan.xyz.numpy().T, strict=True))
    columns |= {"intensity": scan.reflectivity.numpy()} | changes
    columns = {name: column for name, column in columns.items() if column is not None}
    return np.array(np.rec.fromarrays(list(columns.values()), names=list(columns)))


def save_bin(path, points):
    structured_to_unstructured(points, "<f4").tofile(path)


def save_pcd(path, points, encoding="binary"):
    names = points.dtype.names
    cloud = PointCloud.from_points(
        [points[n] for n in names], names, [points.dtype[n] for n in names]
    )
    cloud.save(path, Encoding(encoding))


def save_ply(path, points, encoding="binary_little_endian", newline="\n"):
    """With a face after the vertices."""
    header = ["ply", f"format {encoding} 1.0", "comment kept", f"element vertex {len(points)}"]
    header += [f"property {PLY_TYPES[points.dtype[n].str[1:]]} {n}" for n in points.dtype.names]
    header += ["element face 1", "property list uchar uchar vertex_indices", "end_header"]
    if encoding == "ascii":
        body = [*(" ".join(map(str, row)) for row in points), "3 0 1 2"]
        path.write_bytes(newline.join([*header, *body, ""]).encode())
    else:
        body = points.astype(points.dtype.newbyteorder(">" if "big" in encoding else "<"))
        path.write_bytes("\n".join([*header, ""]).encode() + body.tobytes() + bytes([3, 0, 1, 2]))


def save_las(path, points, step=1e-6):
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = [step] * 3, [np.median(points[a]).round() for a in "xyz"]
    las = laspy.LasData(header)
    las.x, las.y, las.z = (points[axis].astype(float) for axis in "xyz")
    las.intensity, las.gps_time = points["intensity"], np.arange(len(points)) / 7
    las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("mine", 7, "", b"kept")])
    las.write(path)


def save_bag(path, points, topics=("/lidar/points",), messages=1):
    """ROS 1 for a .bag and otherwise ROS 2, with each point padded."""
    old = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if old else Stores.ROS2_HUMBLE)
    kind, names, types = "sensor_msgs/msg/PointCloud2", points.dtype.names, store.types
    layout = {
        "names": names,
        "formats": [points.dtype[n] for n in names],
        "itemsize": 8 * len(names) + 3,
    }
    padded = points.astype(layout | {"offsets": [8 * n for n in range(len(names))]})
    fields = [
        types["sensor_msgs/msg/PointField"](name, 8 * n, ROS_TYPES[points.dtype[name].str[1:]], 1)
        for n, name in enumerate(names)
    ]
    with rosbag1.Writer(path) if old else rosbag2.Writer(path, version=8) as bag:
        for topic in topics:
            connection = bag.add_connection(topic, kind, typestore=store)
            for second in range(messages):
                header = types["std_msgs/msg/Header"](
                    *[0] * old, types["builtin_interfaces/msg/Time"](second, 5), "lidar"
                )
                data = np.frombuffer(padded.tobytes(), np.uint8)
                message = types[kind](
                    header, 1, len(points), fields, False, padded.itemsize, len(data), data, False
                )
                bag.write(
                    connection,
                    second,
                    (store.serialize_ros1 if old else store.serialize_cdr)(message, kind),
                )
