"""Writers of scan files in each format, as other programs make them, and independent parsers."""

import struct
from io import BytesIO
from pathlib import Path

import laspy
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from pypcd4 import Encoding, PointCloud
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

PLY_TYPES = {"f4": "float", "f8": "double", "u1": "uchar", "u2": "ushort"}
ROS_TYPES = {"u1": 2, "u2": 4, "f4": 7, "f8": 8, "i8": 9, "u8": 10, "b1": 11}


def points_of(scan, **changes):
    """Turn a scan into a structured array. `changes` adds or replaces fields; None drops one."""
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
    """Write a PLY that has a comment, and one face after its vertices."""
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
    """Write a LAS 1.4 or LAZ of point format 6, with an extended record that copies must keep."""
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = [step] * 3, [np.median(points[a]).round() for a in "xyz"]
    las = laspy.LasData(header)
    las.x, las.y, las.z = (points[axis].astype(float) for axis in "xyz")
    las.intensity, las.gps_time = points["intensity"], np.arange(len(points)) / 7
    las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("mine", 7, "", b"kept")])
    las.write(path)


def save_bag(path, points, topics=("/lidar/points",), messages=1, prepare=None, damage=None):
    """Write a bag of padded PointCloud2 messages: ROS 1 for a .bag, and otherwise ROS 2.

    `prepare` is called with the writer before it opens. `damage` is called with each message's
    number and bytes, and returns the bytes to store.
    """
    ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    kind = "sensor_msgs/msg/PointCloud2"
    names = points.dtype.names
    types = store.types
    sequence = [0] if ros1 else []  # only ROS 1's header has a sequence number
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
    writer = rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=8)
    if prepare:
        prepare(writer)
    with writer as bag:
        for topic in topics:
            connection = bag.add_connection(topic, kind, typestore=store)
            for second in range(messages):
                header = types["std_msgs/msg/Header"](
                    *sequence, types["builtin_interfaces/msg/Time"](second, 5), "lidar"
                )
                data = np.frombuffer(padded.tobytes(), np.uint8)
                message = types[kind](
                    header, 1, len(points), fields, False, padded.itemsize, len(data), data, False
                )
                raw = bytes((store.serialize_ros1 if ros1 else store.serialize_cdr)(message, kind))
                bag.write(connection, second * 10**8, damage(second, raw) if damage else raw)


def parse_pcd(path):
    """Parse a binary or ascii PCD into a structured array, without any PCD library."""
    start, _, rest = Path(path).read_bytes().partition(b"\nDATA ")
    encoding, _, body = rest.partition(b"\n")
    header = {key: values for key, *values in map(str.split, start.decode().splitlines())}
    fields = zip(*(header[key] for key in ("FIELDS", "TYPE", "SIZE", "COUNT")), strict=True)
    dtype = [
        (
            name if name != "_" else f"_{n}",
            kind.lower() + size,
            () if count == "1" else (int(count),),
        )
        for n, (name, kind, size, count) in enumerate(fields)
    ]
    rows = np.loadtxt(BytesIO(body), dtype) if encoding == b"ascii" else np.frombuffer(body, dtype)
    assert len(rows) == int(header["POINTS"][0])
    return rows


def parse_las(path):
    """Parse the extra bytes of an uncompressed LAS 1.4 of point format 6, without laspy."""
    content = Path(path).read_bytes()
    at, points, records, _, size = struct.unpack_from("<HIIBH", content, 94)
    dtype = [("usual", "V30")]
    for _ in range(records):
        owner, number, length = struct.unpack_from("<16sHH", content, at + 2)
        for start in range(at + 54, at + 54 + length, 192):
            if (owner.rstrip(b"\0"), number) == (b"LASF_Spec", 4):
                kind, name = struct.unpack_from("<2xBx32s", content, start)
                dtype.append((name.rstrip(b"\0").decode(), {1: "u1", 3: "<u2", 9: "<f4"}[kind]))
        at += 54 + length
    assert np.dtype(dtype).itemsize == size
    return np.frombuffer(content, dtype, struct.unpack_from("<Q", content, 247)[0], points)
