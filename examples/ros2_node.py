"""A ROS 2 node that runs a file of `ringvox export`. It needs only numpy, onnxruntime and rclpy.

    python3 ros2_node.py --ros-args -p model:=MODEL.onnx -r points:=/lidar/points -p height:=1.9

It publishes `labelled_points` and `occupied_voxels`, in the frame and with the stamp of each scan.
"""

import json
from array import array
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime

# The sensor's height above the road in metres, its angles on the vehicle in degrees, and the
# intensity that is full reflectivity. 0 leaves each as the model takes it.
MOUNT = dict.fromkeys(["height", "roll", "pitch", "yaw", "intensity_max"], 0.0)
TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))  # of a PointField
FIELDS = [(name, "<f4") for name in ("x", "y", "z", "rgb", "confidence")] + [("label", "<u4")]


class Labeller:
    """Labels PointCloud2 messages with an ONNX file. The options are those of `MOUNT`."""

    def __init__(self, model: str, **options: float) -> None:
        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        stored = self.session.get_modelmeta().custom_metadata_map
        self.facts = {key: json.loads(value) for key, value in stored.items()}
        height, roll, pitch, yaw, intensity_max = (MOUNT | options).values()
        self.intensity_scale = self.facts["intensity_max"] / intensity_max if intensity_max else 1
        self.input_from_sensor = np.eye(4)
        if self.facts["input_from_vehicle"]:
            vehicle_from_sensor = turn(0, 1, yaw) @ turn(2, 0, pitch) @ turn(1, 2, roll)
            vehicle_from_sensor[2, 3] = height or self.facts["sensor"]["height"]
            self.input_from_sensor = self.facts["input_from_vehicle"] @ vehicle_from_sensor
        elif any((height, roll, pitch, yaw)):
            raise ValueError("This model keeps the frame of its training scans. Give no mount.")

    def __call__(self, cloud: Any) -> dict[str, np.ndarray]:
        """Return the rows of `FIELDS` for each topic that the model has a result for."""
        rows = rows_of(cloud)
        xyz = np.stack([rows[axis] for axis in "xyz"], 1).astype("f4")
        if (intensity := field(rows, "reflectivity", "intensity")) is None:
            raise ValueError(f"The cloud has no intensity, among {', '.join(rows.dtype.names)}.")
        intensity = intensity * float(self.intensity_scale)
        points = np.column_stack([moved(self.input_from_sensor, xyz), intensity]).astype("f4")
        points[~xyz.any(1)] = np.nan  # a driver's missing return, which the mount has moved
        inputs = {"points": points}
        if len(self.session.get_inputs()) > 1:
            inputs["ring"] = rings_of(rows, xyz, cloud.height).astype("i8")
        names = [each.name for each in self.session.get_outputs()]
        found = dict(zip(names, self.session.run(names, inputs), strict=True))

        results = {}
        if (labels := found.get("labels")) is not None:
            results["labelled_points"] = self.rows("labels", xyz, labels, found["confidence"])
        if (occupancy := found.get("occupancy")) is not None:
            grid = self.facts["grid"]
            voxels = np.unravel_index(np.flatnonzero(occupancy > 0), occupancy.shape)
            xyz = (np.stack(voxels, 1) + 0.5) * grid["voxel_size"] + grid["origin"]
            xyz = moved(np.linalg.solve(self.input_from_sensor, grid["input_from_grid"]), xyz)
            results["occupied_voxels"] = self.rows("occupancy", xyz, occupancy[voxels], np.nan)
        return results

    def rows(self, output: str, xyz: np.ndarray, labels: np.ndarray, confidence: Any) -> np.ndarray:
        rows = np.empty(len(xyz), FIELDS)
        colours = (np.array(self.facts[output]["colours"]) @ [2**16, 2**8, 1]).astype("<u4")
        rows["x"], rows["y"], rows["z"] = xyz.T
        rows["rgb"], rows["label"] = colours.view("<f4")[labels], labels
        rows["confidence"] = confidence
        return rows


def turn(first: int, second: int, degrees: float) -> np.ndarray:
    """Return the (4, 4) rotation that turns one axis towards another."""
    cos, sin, pose = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.eye(4)
    pose[np.ix_([first, second], [first, second])] = [[cos, -sin], [sin, cos]]
    return pose


def moved(pose: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    return xyz @ pose[:3, :3].T + pose[:3, 3]


def rows_of(cloud: Any) -> np.ndarray:
    """View a PointCloud2 as a structured array, whatever its padding and byte order."""
    order = ">" if cloud.is_bigendian else "<"
    fields = {f.name: (order + TYPES[f.datatype], f.offset) for f in cloud.fields}
    steps = cloud.row_step, cloud.point_step
    return np.ndarray((cloud.height, cloud.width), np.dtype(fields), cloud.data, 0, steps).ravel()


def field(rows: np.ndarray, *names: str) -> np.ndarray | None:
    return next((rows[name] for name in names if name in rows.dtype.names), None)


def rings_of(rows: np.ndarray, xyz: np.ndarray, height: int) -> np.ndarray:
    """Take the rings from a field, an organised cloud's rows, or an order like KITTI's."""
    if (rings := field(rows, "ring", "channel")) is not None:
        return rings
    if 4 <= height <= 256:
        return np.arange(len(rows)) * height // len(rows)
    turns = np.arctan2(xyz[:, 1], xyz[:, 0]) / (2 * np.pi) % 1
    rings = np.cumsum(np.diff(turns, prepend=0) < -0.6)
    if len(rings) > 1000 and not 4 <= rings[-1] < 256:
        raise ValueError("The model needs rings. Have the driver publish a `ring` field.")
    return rings


def main() -> None:
    import rclpy.executors
    from rcl_interfaces.msg import ParameterDescriptor
    from rclpy.qos import QoSProfile, ReliabilityPolicy
    from sensor_msgs.msg import PointCloud2, PointField

    rclpy.init()
    node = rclpy.create_node("ringvox")
    any_number = ParameterDescriptor(dynamic_typing=True)
    mount = {k: float(node.declare_parameter(k, v, any_number).value) for k, v in MOUNT.items()}
    labeller = Labeller(node.declare_parameter("model", "model.onnx").value, **mount)
    topics = "labelled_points", "occupied_voxels"
    publishers = {topic: node.create_publisher(PointCloud2, topic, 1) for topic in topics}
    fields = [
        PointField(name=name, offset=4 * n, datatype=7 if kind == "<f4" else 6, count=1)
        for n, (name, kind) in enumerate(FIELDS)
    ]

    def label(cloud: PointCloud2) -> None:
        try:
            results = labeller(cloud)
        except ValueError as error:
            node.get_logger().error(str(error), throttle_duration_sec=5)
            return
        for topic, rows in results.items():
            message = PointCloud2(header=cloud.header, height=1, width=len(rows), fields=fields)
            message.point_step, message.row_step = rows.itemsize, rows.nbytes
            message.data = array("B", rows.tobytes())
            publishers[topic].publish(message)

    # With a depth of 1, a new scan replaces one that is still waiting.
    latest = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
    node.create_subscription(PointCloud2, "points", label, latest)
    with suppress(KeyboardInterrupt, rclpy.executors.ExternalShutdownException):
        rclpy.spin(node)


if __name__ == "__main__":
    main()
