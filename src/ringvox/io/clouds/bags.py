"""PointCloud2 messages in ROS 1 and ROS 2 bags. Each one's labelled copy is a PCD file."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.arrays import write_as_pcd
from ringvox.io.clouds.cloud import Cloud, Columns

_POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
_DTYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], start=1))


def read(path: Path, topic: str | None) -> Iterator[Cloud]:
    with AnyReader([path], default_typestore=get_typestore(Stores.LATEST)) as bag:
        chosen = [
            c
            for c in bag.connections
            if c.msgtype == _POINT_CLOUD
            and (topic is None or topic.strip("/") == c.topic.strip("/"))
        ]
        if not sum(connection.msgcount for connection in chosen):
            topics = sorted({f"{c.topic} ({c.msgtype})" for c in bag.connections})
            remedy = (
                "Choose one." if topic else "Raw packets need the sensor's driver to decode them."
            )
            raise DataError(
                f"{path} has no PointCloud2{f' on {topic}' if topic else ''}. "
                f"Its topics: {', '.join(topics) or 'none'}. {remedy}"
            )
        numbers: Counter[str] = Counter()
        for connection, _, raw in bag.messages(chosen):
            message: Any = bag.deserialize(raw, connection.msgtype)
            folder = re.sub(r"\W", "_", connection.topic.strip("/"))  # it must not lead elsewhere
            number, stamp = numbers[folder], message.header.stamp
            numbers[folder] += 1
            source = f"{path}, message {number} of {connection.topic}"
            name = f"{path.name}/{folder}/{number:06d}_{stamp.sec}.{stamp.nanosec:09d}.pcd"
            require_scan_size(source, message.height * message.width)
            columns = _columns(message)
            yield Cloud(source, name, columns, partial(write_as_pcd, columns))


def _columns(message: Any) -> Columns:
    """Points and rows may both be padded."""
    shape, strides = (
        (message.height, message.width),
        (message.row_step or message.width * message.point_step, message.point_step),
    )
    columns = {}
    for field in message.fields:
        dtype = np.dtype((">" if message.is_bigendian else "<") + _DTYPES[field.datatype])
        for part in range(max(field.count, 1)):
            offset = (field.offset + part * dtype.itemsize) * all(shape)
            values: np.ndarray = np.ndarray(shape, dtype, message.data, offset, strides).flatten()
            columns[field.name if field.count < 2 else f"{field.name}_{part}"] = values
    return columns
