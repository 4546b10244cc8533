"""Point clouds in ROS 1 and ROS 2 bags. Each message's labelled copy is a PCD file."""

import re
import struct
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.arrays import as_pcd
from ringvox.io.clouds.cloud import (
    Cloud,
    Columns,
    MessageHeader,
    distinctly_named,
    explaining,
    require_few_values,
)

POINT_CLOUD, STRING = "sensor_msgs/msg/PointCloud2", "std_msgs/msg/String"
TF = "tf2_msgs/msg/TFMessage"
TRANSFORMS = TF, "tf/msg/tfMessage"
OCCUPANCY, CLASSES = "/occupancy", "/ringvox_classes"  # ringvox appends these to a cloud's topic
_LIVOX = re.compile(r"livox\w*/msg/CustomMsg")  # each Livox driver has its own package
_LIVOX_POINT = {
    "offset_time": "uint32", "x": "float32", "y": "float32", "z": "float32",
    "reflectivity": "uint8", "tag": "uint8", "line": "uint8",
}  # fmt: skip
# The numpy dtype for each `datatype` number of a PointField.
DTYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1))
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MOST_RETRIES = 10_000  # steps into which a damaged bag's duration is divided

# Patterns in the errors with which rosbags refuses a bag, each with its cause and remedy.
_CAUSES = {
    "not indexed|index looks damaged": "has no whole index. Run `rosbag reindex` on it.",
    "end magic": "was not closed. Run `mcap recover` on it.",
    "Storage plugin|metadata|YAML|files are missing": (
        "has a metadata.yaml that does not describe it. Give the .mcap or .db3 files in it."
    ),
    "format '.zstd'": "is compressed. Give its bag's folder, or unpack it with `zstd -d`.",
}


class Bag:
    """An open ROS 1 or ROS 2 bag, which `stack` closes.

    Messages are decoded by the standard definitions of their types, so the bag's own definitions
    may be missing or wrong.
    """

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        self._reader = _open(path, stack)
        self._ros1 = isinstance(self._reader, rosbag1.Reader)
        self._connections = [each for each in self._reader.connections if each.msgcount]
        self._passes = 0  # counts the iterations begun, so that one can notice a later one

    def topics(self, kinds: Container[str]) -> Counter[str]:
        """Count the messages on each topic whose message type is one of `kinds`."""
        counts = Counter[str]()
        for each in self._connections:
            if each.msgtype in kinds:
                counts[each.topic] += each.msgcount
        return counts

    @property
    def span(self) -> tuple[float, float]:
        """The recorder's times of the first and last message, in seconds."""
        return self._reader.start_time / 1e9, self._reader.end_time / 1e9

    @cached_property
    def clouds_by_topic(self) -> Counter[str]:
        """The number of messages on each PointCloud2 or Livox topic."""
        kinds = {each.msgtype for each in self._connections}
        return self.topics({POINT_CLOUD, *filter(_LIVOX.fullmatch, kinds)})

    def cloud_topics(self, topic: str | None) -> dict[str, int]:
        """Count the scans on `topic`, or on each cloud topic. Raise if there are none.

        Unless one is named, the occupancy topics that ringvox added are left out.
        """
        clouds = self.clouds_by_topic
        if topic:
            chosen = [name for name in clouds if name.strip("/") == topic.strip("/")]
        else:
            grids = {name + OCCUPANCY for name in clouds if self.remarks}
            chosen = [name for name in clouds if name not in grids]
        if chosen:
            return {name: clouds[name] for name in chosen}
        listed = (c for c in self._reader.connections if c.topic in clouds or not clouds)
        topics = ", ".join(sorted({f"{c.topic} ({c.msgtype})" for c in listed}))
        remedy = "Choose one of those." if clouds else "Record a PointCloud2 topic."
        if not clouds and re.search("Packet|Velodyne|Pandar", topics):
            remedy = "Raw packets need the sensor's driver to decode them."
        raise DataError(
            f"{self.path} has no PointCloud2{f' on {topic}' if topic else ''}. "
            f"Its topics: {topics or 'none'}. {remedy}"
        )

    @cached_property
    def remarks(self) -> dict[str, list[str]]:
        """The class descriptions that ringvox wrote in this bag, as lines by cloud topic."""
        described = (name for name in self.topics([STRING]) if name.endswith(CLASSES))
        return {
            name.removesuffix(CLASSES): message.data.splitlines()
            for name in described
            for _, _, message in islice(self.decoded([name]), 1)
        }

    def clouds(self, topic: str) -> Iterator[Callable[[], Cloud]]:
        """Yield a function that decodes each scan on `topic`, so that a bad one fails alone.

        The functions read no file, so another thread may call them.
        """
        remarks = self.remarks.get(topic, ())
        for number, name, header, message in self._scans(topic):
            source = f"{self.path}, message {number} of {topic}"
            yield partial(self._cloud, source, name, header, message, remarks)

    def headers(self, topic: str) -> Iterator[tuple[str, MessageHeader]]:
        """Yield each scan's copy name (empty if it is damaged) and header, without its points."""
        return ((name, header) for _, name, header, _ in self._scans(topic))

    def _scans(
        self, topic: str
    ) -> Iterator[tuple[int, str, MessageHeader, tuple[Any, bytes] | None]]:
        """Yield the number, copy name, header and raw message of each scan that the index lists.

        A scan that cannot be reached has an empty name, the previous header and no message.
        """
        bag_name = self.path.resolve().name if self.path.is_dir() else self.path.name
        folder = _folder(topic)
        # Topics that map to one folder number their scans one after the other.
        earlier = (c for c in self._connections if _folder(c.topic) == folder and c.topic < topic)
        first = sum(each.msgcount for each in earlier)
        messages = self._messages([topic])
        header = MessageHeader(0, 0, "")
        for number in range(self.clouds_by_topic[topic]):
            name = ""
            message = None
            with suppress(StopIteration, struct.error, UnicodeDecodeError):
                connection, logged, raw = next(messages)
                message = connection, raw
                # A header follows ROS 1's sequence number, or the word that gives CDR's byte order.
                order = "<" if self._ros1 or raw[1:2] == b"\1" else ">"
                seconds, part, length = struct.unpack_from(f"{order}iII", raw, 4)
                (frame,) = struct.unpack_from(f"{length}s", raw, 16)
                header = MessageHeader(seconds * 10**9 + part, logged, frame.rstrip(b"\0").decode())
                name = f"{bag_name}/{folder}/{first + number:06d}_{seconds}.{part:09d}.pcd"
            yield number, name, header, message

    def decoded(self, topics: Container[str]) -> Iterator[tuple[str, float, Any]]:
        """Yield the topic, recorder's time in seconds and message of each undamaged message."""
        for connection, logged, raw in self._messages(topics):
            try:
                message = self._decode(connection.msgtype, raw)
            except SerdeError:
                continue
            yield connection.topic, logged / 1e9, message

    def _messages(self, topics: Container[str]) -> Iterator[tuple[Any, int, bytes]]:
        """Yield the connection, recorder's time in nanoseconds and bytes of each message.

        Iterators of rosbags may share one file position. So if another iteration began while this
        one was suspended, this one starts again and skips the messages that it has yielded.
        """
        yielded = 0
        while True:
            self._passes += 1
            this_pass = self._passes
            for message in islice(self._undamaged(topics), yielded, None):
                yielded += 1
                yield message
                if self._passes != this_pass:
                    break
            else:
                return

    def _undamaged(self, topics: Container[str]) -> Iterator[tuple[Any, int, bytes]]:
        """Iterate over raw messages, resuming a little later after each damaged chunk."""
        bag = self._reader
        connections = [each for each in self._connections if each.topic in topics]
        if not connections:
            return
        step = (
            bag.duration // min(2 * sum(each.msgcount for each in connections), _MOST_RETRIES) + 1
        )
        start = bag.start_time
        while start < bag.end_time:
            with suppress(Exception):  # the caller counts what is missing
                for connection, logged, raw in bag.messages(connections, start=start):
                    start = logged
                    yield connection, logged, raw
                return
            start += step

    def _decode(self, kind: str, raw: bytes) -> Any:
        kind = TF if kind in TRANSFORMS else kind
        store = type_store(kind, self._ros1)
        return (store.deserialize_ros1 if self._ros1 else store.deserialize_cdr)(raw, kind)

    def _cloud(
        self,
        source: str,
        name: str,
        header: MessageHeader,
        stored: tuple[Any, bytes] | None,
        remarks: Sequence[str],
    ) -> Cloud:
        if stored is None:
            raise DataError(
                f"{self.path} is damaged: some of the scans that it lists cannot be reached. Take "
                "it from the recorder again."
            )
        connection, raw = stored
        if raw[:4] == _ZSTD_MAGIC:
            raise DataError(
                f"{source} is compressed. Give its bag's folder, with the metadata.yaml."
            )
        with explaining(source, "is damaged", "The other messages do not depend on it."):
            kind = connection.msgtype
            message = self._decode(kind, raw)
            columns = _columns(source, message) if kind == POINT_CLOUD else _livox_columns(message)
        return replace(
            as_pcd(source, name, columns),
            envelope=replace(header, rows=getattr(message, "height", 1)),
            remarks=remarks,
        )


def nanoseconds(stamp: Any) -> int:
    """Convert a ROS time message to nanoseconds."""
    return stamp.sec * 10**9 + stamp.nanosec


def _folder(topic: str) -> str:
    return re.sub(r"\W", "_", topic.strip("/"))  # no slash or dot, so it stays in the output


def _open(path: Path, stack: ExitStack) -> Any:
    module = rosbag1 if path.suffix.lower() == ".bag" and path.is_file() else rosbag2
    try:
        return stack.enter_context(module.Reader(path))
    except module.ReaderError as error:
        if "Profile is not" in str(error):
            raise DataError(_not_ros2(path)) from None
        for words, cause in _CAUSES.items():
            if re.search(words, str(error).replace(str(path), "")):
                raise DataError(f"{path} {cause}") from None
        raise


def _not_ros2(path: Path) -> str:
    """Make the error message for an MCAP file that does not hold ROS 2 messages."""
    from mcap.reader import make_reader

    with (next(path.glob("*.mcap")) if path.is_dir() else path).open("rb") as file:
        summary = make_reader(file).get_summary()
    kinds = ", ".join(sorted({each.name for each in summary.schemas.values()})) if summary else "?"
    return (
        f"{path} is not a ROS 2 MCAP, and its messages are not read: {kinds}. Give a ROS 2 bag of "
        "PointCloud2, a ROS 1 .bag, or a file for each scan."
    )


@cache
def type_store(kind: str, ros1: bool) -> Any:
    """Return a rosbags store of message definitions that includes the type `kind`."""
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.LATEST)
    if kind == TF and TF not in store.types:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF))
    if _LIVOX.fullmatch(kind):
        point = "\n".join(f"{dtype} {name}" for name, dtype in _LIVOX_POINT.items())
        store.register(get_types_from_msg(point, kind.replace("CustomMsg", "CustomPoint")))
        fields = "std_msgs/Header header", "uint64 timebase", "uint32 point_num", "uint8 lidar_id"
        whole = "\n".join([*fields, "uint8[3] rsvd", "CustomPoint[] points"])
        store.register(get_types_from_msg(whole, kind))
    return store


def _columns(source: str, message: Any) -> Columns:
    """Unpack the fields of a PointCloud2 message, whose points and rows may both be padded."""
    require_scan_size(source, message.height * message.width)
    require_few_values(source, sum(field.count for field in message.fields))
    shape = message.height, message.width
    strides = message.row_step or message.width * message.point_step, message.point_step
    if message.height * message.width * max(message.point_step, 1) > len(message.data):
        raise ValueError("it holds fewer points than it declares")
    columns = []
    for field in message.fields:
        if field.datatype not in DTYPES:
            raise ValueError(f"its field {field.name} has the unknown type {field.datatype}")
        dtype = np.dtype((">" if message.is_bigendian else "<") + DTYPES[field.datatype])
        if field.offset + field.count * dtype.itemsize > message.point_step and all(shape):
            raise ValueError(f"its field {field.name} lies outside the point")
        for part in range(max(field.count, 1)):
            offset = field.offset + part * dtype.itemsize if all(shape) else 0
            values: np.ndarray = np.ndarray(shape, dtype, message.data, offset, strides).flatten()
            columns.append((field.name if field.count < 2 else f"{field.name}_{part}", values))
    return distinctly_named(columns)


def _livox_columns(message: Any) -> Columns:
    return {
        name: np.array([getattr(point, name) for point in message.points], dtype)
        for name, dtype in _LIVOX_POINT.items()
    }
