"""Point clouds in ROS 1 and ROS 2 bags. Each message's labelled copy is a PCD file."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.arrays import as_pcd
from ringvox.io.clouds.cloud import Cloud, Columns, distinctly_named, explaining, require_few_values

_POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
_LIVOX = re.compile(r"livox\w*/msg/CustomMsg")  # each of its drivers has a package of its own
_LIVOX_POINT = {
    "offset_time": "uint32", "x": "float32", "y": "float32", "z": "float32",
    "reflectivity": "uint8", "tag": "uint8", "line": "uint8",
}  # fmt: skip
_DTYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1))
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

# What rosbags says of a bag that it cannot open, and what that means.
_CAUSES = {
    "not indexed|index looks damaged": "has no whole index. Run `rosbag reindex` on it.",
    "end magic": "was not closed. Run `mcap recover` on it.",
    "Profile is not": "is not a ROS 2 MCAP, and one of ROS 1 is not read. Give the .bag.",
    "Storage plugin|metadata|YAML|files are missing": (
        "has a metadata.yaml that does not describe it. Give the .mcap or .db3 files in it."
    ),
    "format '.zstd'": "is compressed. Give its bag's folder, or unpack it with `zstd -d`.",
}


def messages(path: Path, topic: str | None) -> Iterator[Callable[[], Cloud]]:
    """Types have their standard definitions, so a bag's own need not be sound."""
    with ExitStack() as stack:
        bag = _open(path, stack)
        chosen, numbers = _connections(path, bag, topic), Counter[str]()
        for connection, raw in _readable(bag, chosen):
            folder = re.sub(r"\W", "_", connection.topic.strip("/"))  # it must not lead elsewhere
            source = f"{path}, message {numbers[folder]} of {connection.topic}"
            name = f"{path.resolve().name if path.is_dir() else path.name}/{folder}"
            name += f"/{numbers[folder]:06d}"
            numbers[folder] += 1
            ros1 = isinstance(bag, rosbag1.Reader)
            yield partial(_cloud, source, name, raw, connection.msgtype, ros1)
        listed = sum(connection.msgcount for connection in chosen)
    if numbers.total() < listed:
        raise DataError(
            f"{path} is damaged: {listed - numbers.total():,} of the {listed:,} scans that it "
            "lists cannot be reached. Take it from the recorder again."
        )


def _open(path: Path, stack: ExitStack) -> Any:
    module = rosbag1 if path.suffix.lower() == ".bag" and path.is_file() else rosbag2
    try:
        return stack.enter_context(module.Reader(path))
    except module.ReaderError as error:
        for words, cause in _CAUSES.items():
            if re.search(words, str(error).replace(str(path), "")):
                raise DataError(f"{path} {cause}") from None
        raise


def _connections(path: Path, bag: Any, topic: str | None) -> list[Any]:
    clouds = [
        each
        for each in bag.connections
        if each.msgcount and (each.msgtype == _POINT_CLOUD or _LIVOX.fullmatch(each.msgtype))
    ]
    if chosen := [c for c in clouds if topic is None or topic.strip("/") == c.topic.strip("/")]:
        return chosen
    topics = ", ".join(sorted({f"{c.topic} ({c.msgtype})" for c in clouds or bag.connections}))
    remedy = "Choose one of those." if clouds else "Record a PointCloud2 topic."
    if not clouds and re.search("Packet|Velodyne|Pandar", topics):
        remedy = "Raw packets need the sensor's driver to decode them."
    raise DataError(
        f"{path} has no PointCloud2{f' on {topic}' if topic else ''}. "
        f"Its topics: {topics or 'none'}. {remedy}"
    )


def _readable(bag: Any, connections: list[Any]) -> Iterator[tuple[Any, bytes]]:
    """A damaged chunk ends the library's reading, so it is taken up again a little later."""
    step = bag.duration // min(2 * sum(each.msgcount for each in connections), 10_000) + 1
    start = bag.start_time
    while start < bag.end_time:
        with suppress(Exception):  # the caller counts what is missing
            for connection, time, raw in bag.messages(connections, start=start):
                start = time
                yield connection, raw
            return
        start += step


def _cloud(source: str, name: str, raw: bytes, kind: str, ros1: bool) -> Cloud:
    if raw[:4] == _ZSTD_MAGIC:
        raise DataError(f"{source} is compressed. Give its bag's folder, with the metadata.yaml.")
    with explaining(source, "is damaged", "The other messages do not depend on it."):
        store = _types(kind, ros1)
        message = (store.deserialize_ros1 if ros1 else store.deserialize_cdr)(raw, kind)
        columns = _columns(source, message) if kind == _POINT_CLOUD else _livox_columns(message)
    stamp = message.header.stamp
    return as_pcd(source, f"{name}_{stamp.sec}.{stamp.nanosec:09d}.pcd", columns)


@cache
def _types(kind: str, ros1: bool) -> Any:
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.LATEST)
    if kind != _POINT_CLOUD:
        point = "\n".join(f"{dtype} {name}" for name, dtype in _LIVOX_POINT.items())
        store.register(get_types_from_msg(point, kind.replace("CustomMsg", "CustomPoint")))
        fields = "std_msgs/Header header", "uint64 timebase", "uint32 point_num", "uint8 lidar_id"
        whole = "\n".join([*fields, "uint8[3] rsvd", "CustomPoint[] points"])
        store.register(get_types_from_msg(whole, kind))
    return store


def _columns(source: str, message: Any) -> Columns:
    """Points and rows may both be padded."""
    require_scan_size(source, message.height * message.width)
    require_few_values(source, sum(field.count for field in message.fields))
    shape = message.height, message.width
    strides = message.row_step or message.width * message.point_step, message.point_step
    if message.height * message.width * max(message.point_step, 1) > len(message.data):
        raise ValueError("it holds fewer points than it declares")
    columns = []
    for field in message.fields:
        if field.datatype not in _DTYPES:
            raise ValueError(f"its field {field.name} has the unknown type {field.datatype}")
        dtype = np.dtype((">" if message.is_bigendian else "<") + _DTYPES[field.datatype])
        if field.offset + field.count * dtype.itemsize > message.point_step and all(shape):
            raise ValueError(f"its field {field.name} lies outside the point")
        for part in range(max(field.count, 1)):
            offset = (field.offset + part * dtype.itemsize) * all(shape)
            values: np.ndarray = np.ndarray(shape, dtype, message.data, offset, strides).flatten()
            columns.append((field.name if field.count < 2 else f"{field.name}_{part}", values))
    return distinctly_named(columns)


def _livox_columns(message: Any) -> Columns:
    return {
        name: np.array([getattr(point, name) for point in message.points], dtype)
        for name, dtype in _LIVOX_POINT.items()
    }
