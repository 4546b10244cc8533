"""A ROS 2 bag in one MCAP file."""

from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from mcap.writer import CompressionType, Writer

from ringvox.io.clouds.bags import DTYPES, POINT_CLOUD, STRING, TF, types
from ringvox.io.clouds.cloud import Columns, MessageHeader

_DATATYPES = {dtype: number for number, dtype in reversed(DTYPES.items())}
# Reliable and transient local, so that a viewer that joins late is still sent the message.
_LATCHED = """\
- history: 1
  depth: 1
  reliability: 1
  durability: 1
  deadline: {sec: 0, nsec: 0}
  lifespan: {sec: 0, nsec: 0}
  liveliness: 1
  liveliness_lease_duration: {sec: 0, nsec: 0}
  avoid_ros_namespace_conventions: false
"""


class Transform(NamedTuple):
    stamp: int  # nanoseconds
    parent: str
    child: str
    pose: Sequence[float]  # x, y, z and a quaternion with w last


class McapWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._writer, self._store = Writer(file, compression=CompressionType.LZ4), types(TF, False)
        self._schemas: dict[str, int] = {}
        self._channels: dict[str, int] = {}
        self._writer.start("ros2", "ringvox")

    def cloud(self, topic: str, envelope: MessageHeader, columns: Columns) -> None:
        """Packed colours are declared as a float, which is how PCL and RViz have them."""
        layout = np.dtype([(name, f"<{c.dtype.str[1:]}") for name, c in columns.items()], True)
        points, fields = np.zeros(len(next(iter(columns.values()))), layout), []
        for name, column in columns.items():
            assert layout.fields is not None
            points[name], (dtype, offset, *_) = column, layout.fields[name]
            code = "f4" if name == "rgb" and dtype == "u4" else dtype.str[1:]
            fields.append(
                self._new("sensor_msgs/msg/PointField", name, offset, _DATATYPES[code], 1)
            )
        rows = envelope.rows if len(points) else 1
        width, step = len(points) // rows, layout.itemsize
        dense = all(np.isfinite(c).all() for n, c in columns.items() if n in ("x", "y", "z"))
        header, data = self._header(envelope.stamp, envelope.frame), points.view(np.uint8)
        message = self._new(
            POINT_CLOUD, header, rows, width, fields, False, step, step * width, data, dense
        )
        self._serialised(topic, envelope.logged, message)

    def transforms(self, topic: str, logged: int, transforms: Iterable[Transform]) -> None:
        stamped = []
        for stamp, parent, child, pose in transforms:
            place = self._new("geometry_msgs/msg/Vector3", *pose[:3])
            rotation = self._new("geometry_msgs/msg/Quaternion", *pose[3:])
            moved = self._new("geometry_msgs/msg/Transform", place, rotation)
            header = self._header(stamp, parent)
            stamped.append(self._new("geometry_msgs/msg/TransformStamped", header, child, moved))
        self._serialised(topic, logged, self._new(TF, stamped))

    def text(self, topic: str, logged: int, text: str) -> None:
        self._serialised(topic, logged, self._new(STRING, text))

    def finish(self) -> None:
        self._writer.finish()

    def _serialised(self, topic: str, logged: int, message: Any) -> None:
        kind = message.__msgtype__
        content = bytes(self._store.serialize_cdr(message, kind))
        if kind not in self._schemas:
            definition = self._store.generate_msgdef(kind, ros_version=2)[0].encode()
            self._schemas[kind] = self._writer.register_schema(kind, "ros2msg", definition)
        if topic not in self._channels:
            latched = kind == STRING or topic.endswith("tf_static")
            self._channels[topic] = self._writer.register_channel(
                topic, "cdr", self._schemas[kind], {"offered_qos_profiles": _LATCHED * latched}
            )
        self._writer.add_message(self._channels[topic], logged, content, logged)

    def _header(self, stamp: int, frame: str) -> Any:
        time = self._new("builtin_interfaces/msg/Time", *divmod(stamp, 10**9))
        return self._new("std_msgs/msg/Header", time, frame)

    def _new(self, kind: str, *values: Any) -> Any:
        return self._store.types[kind](*values)
