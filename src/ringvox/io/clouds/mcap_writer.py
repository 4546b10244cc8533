"""Writing a ROS 2 bag as one MCAP file."""

from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from mcap.writer import CompressionType, Writer

from ringvox.io.clouds.bags import DTYPES, POINT_CLOUD, STRING, TF, type_store
from ringvox.io.clouds.cloud import Columns, MessageHeader

_DATATYPES = {dtype: number for number, dtype in reversed(DTYPES.items())}
# The QoS profile of a latched topic, whose message a viewer gets even if it joins late.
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
    """The pose of the frame `child` in the frame `parent` at one time, for a /tf message."""

    stamp: int  # nanoseconds
    parent: str
    child: str
    pose: Sequence[float]  # x, y, z and a quaternion with w last


class McapWriter:
    """Writes ROS 2 messages to an MCAP file. `logged` is the recorder's time in nanoseconds."""

    def __init__(self, file: BinaryIO) -> None:
        self._writer = Writer(file, compression=CompressionType.LZ4)
        self._store = type_store(TF, ros1=False)
        self._schemas: dict[str, int] = {}
        self._channels: dict[str, int] = {}
        self._writer.start("ros2", "ringvox")

    def cloud(self, topic: str, header: MessageHeader, columns: Columns) -> None:
        """Write a PointCloud2 message with one field for each column."""
        layout = np.dtype([(name, f"<{c.dtype.str[1:]}") for name, c in columns.items()], True)
        assert layout.fields is not None
        points = np.zeros(len(next(iter(columns.values()))), layout)
        fields = []
        for name, column in columns.items():
            points[name] = column
            dtype, offset, *_ = layout.fields[name]
            # PCL and RViz expect packed colours to be declared as a float.
            code = "f4" if name == "rgb" and dtype == "u4" else dtype.str[1:]
            fields.append(
                self._new("sensor_msgs/msg/PointField", name, offset, _DATATYPES[code], 1)
            )
        rows = header.rows if len(points) else 1
        width = len(points) // rows
        step = layout.itemsize
        dense = all(np.isfinite(c).all() for n, c in columns.items() if n in ("x", "y", "z"))
        ros_header = self._header(header.stamp, header.frame)
        data = points.view(np.uint8)
        message = self._new(
            POINT_CLOUD, ros_header, rows, width, fields, False, step, step * width, data, dense
        )
        self._write(topic, header.logged, message)

    def transforms(self, topic: str, logged: int, transforms: Iterable[Transform]) -> None:
        """Write one TFMessage that holds all `transforms`."""
        stamped = []
        for stamp, parent, child, pose in transforms:
            translation = self._new("geometry_msgs/msg/Vector3", *pose[:3])
            rotation = self._new("geometry_msgs/msg/Quaternion", *pose[3:])
            motion = self._new("geometry_msgs/msg/Transform", translation, rotation)
            header = self._header(stamp, parent)
            stamped.append(self._new("geometry_msgs/msg/TransformStamped", header, child, motion))
        self._write(topic, logged, self._new(TF, stamped))

    def text(self, topic: str, logged: int, text: str) -> None:
        """Write a String message on a latched topic."""
        self._write(topic, logged, self._new(STRING, text))

    def finish(self) -> None:
        """Write the index and footer, without which the file is incomplete."""
        self._writer.finish()

    def _write(self, topic: str, logged: int, message: Any) -> None:
        """Serialise and add a message, registering its type and topic on their first use."""
        kind = message.__msgtype__
        content = bytes(self._store.serialize_cdr(message, kind))
        if kind not in self._schemas:
            definition = self._store.generate_msgdef(kind, ros_version=2)[0].encode()
            self._schemas[kind] = self._writer.register_schema(kind, "ros2msg", definition)
        if topic not in self._channels:
            latched = kind == STRING or topic.endswith("tf_static")
            metadata = {"offered_qos_profiles": _LATCHED if latched else ""}
            self._channels[topic] = self._writer.register_channel(
                topic, "cdr", self._schemas[kind], metadata
            )
        self._writer.add_message(self._channels[topic], logged, content, logged)

    def _header(self, stamp: int, frame: str) -> Any:
        time = self._new("builtin_interfaces/msg/Time", *divmod(stamp, 10**9))
        return self._new("std_msgs/msg/Header", time, frame)

    def _new(self, kind: str, *values: Any) -> Any:
        return self._store.types[kind](*values)
