"""A ROS 2 node that runs a file of `ringvox export`. It needs only numpy, onnxruntime and rclpy.

python3 ros2_node.py --ros-args -p model:=MODEL.onnx -r points:=/lidar/points -p height:=1.9
"""

import json
import sys
from array import array
from typing import Any

import numpy as np
import onnxruntime

OPTIONS = "height", "roll", "pitch", "yaw", "intensity_max"  # in metres and degrees
TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))  # of a PointField
FIELDS = [(name, "<f4") for name in ("x", "y", "z", "rgb", "confidence")] + [("label", "<u4")]


class Labeller:
    """Labels PointCloud2 messages with an ONNX file, under any of the `OPTIONS`."""

    def __init__(self, model: str, intensity_max: float | None = None, **mount: float) -> None:
        if intensity_max is not None and not intensity_max > 0:
            raise ValueError(f"intensity_max is {intensity_max}. Give a positive number.")
        self.intensity_max = intensity_max
        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        stored = self.session.get_modelmeta().custom_metadata_map
        self.facts = facts = {key: json.loads(value) for key, value in stored.items()}
        self.input_from_sensor = np.diag([facts["units_per_metre"]] * 3 + [1])
        if facts["input_from_vehicle"]:
            roll, pitch, yaw = (mount.get(angle, 0) for angle in ("roll", "pitch", "yaw"))
            vehicle_from_sensor = turn(0, 1, yaw) @ turn(2, 0, pitch) @ turn(1, 2, roll)
            vehicle_from_sensor[2, 3] = mount.get("height", facts["sensor"]["height"])
            self.input_from_sensor = facts["input_from_vehicle"] @ vehicle_from_sensor
        elif mount:
            raise ValueError("This model keeps the frame of its training scans. Give no mount.")

    def __call__(self, cloud: Any) -> dict[str, np.ndarray]:
        """Return the rows of `FIELDS` for each topic that the model has a result for."""
        rows = rows_of(cloud)
        xyz = np.stack([rows[axis] for axis in "xyz"], 1).astype("f4")
        returns = np.where(xyz.any(1, keepdims=True), xyz, np.nan)  # drivers write 0 for none
        points = np.column_stack([moved(self.input_from_sensor, returns), self.intensity(rows)])
        inputs = {"points": points.astype("f4")}
        if len(self.session.get_inputs()) > 1:
            inputs["ring"] = rings_of(rows, returns, cloud.height).astype("i8")
        names = [each.name for each in self.session.get_outputs()]
        found, results = dict(zip(names, self.session.run(names, inputs), strict=True)), {}
        if (labels := found.get("labels")) is not None:
            results["labelled_points"] = self.rows("labels", xyz, labels, found["confidence"])
        if (occupancy := found.get("occupancy")) is not None:
            grid, voxels = self.facts["grid"], np.nonzero(occupancy)
            xyz = (np.stack(voxels, 1) + 0.5) * grid["voxel_size"] + grid["origin"]
            xyz = moved(np.linalg.solve(self.input_from_sensor, grid["input_from_grid"]), xyz)
            results["occupied_voxels"] = self.rows("occupancy", xyz, occupancy[voxels], np.nan)
        return results

    def intensity(self, rows: np.ndarray) -> np.ndarray:
        if self.facts["conventions"]["intensity_field"] == "none":
            return np.zeros(len(rows))
        if (values := varying_field(rows, "reflectivity", "intensity")) is None:
            raise ValueError(f"The cloud has no intensity that varies, among {rows.dtype.names}.")
        if self.intensity_max:
            return values * float(self.facts["intensity_max"] / self.intensity_max)
        if (most := np.nanmax(values)) > max(255, self.facts["intensity_max"]):
            raise ValueError(f"Intensity reaches {most}. Give its full scale as intensity_max.")
        return values

    def rows(self, output: str, xyz: np.ndarray, labels: np.ndarray, confidence: Any) -> np.ndarray:
        colours = (np.array(self.facts[output]["colours"]) @ [2**16, 2**8, 1]).astype("<u4")
        columns = *xyz.T, colours.view("<f4")[labels], np.full(len(xyz), confidence), labels
        return np.rec.fromarrays(columns, FIELDS)


def turn(first: int, second: int, degrees: float) -> np.ndarray:
    """Return the (4, 4) rotation that turns one axis towards another."""
    cos, sin, pose = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.eye(4)
    pose[np.ix_([first, second], [first, second])] = [[cos, -sin], [sin, cos]]
    return pose


def moved(pose: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    return xyz @ pose[:3, :3].T + pose[:3, 3]


def rows_of(cloud: Any) -> np.ndarray:
    """View a PointCloud2 as a structured array, whatever its padding and byte order."""
    order, steps = ">" if cloud.is_bigendian else "<", (cloud.row_step, cloud.point_step)
    fields = {f.name: (order + TYPES[f.datatype], f.offset) for f in cloud.fields}
    return np.ndarray((cloud.height, cloud.width), np.dtype(fields), cloud.data, 0, steps).ravel()


def varying_field(rows: np.ndarray, *names: str) -> np.ndarray | None:
    columns = (rows[name] for name in names if name in rows.dtype.names)
    return next((each for each in columns if (np.diff(np.nan_to_num(each)) != 0).any()), None)


def rings_of(rows: np.ndarray, xyz: np.ndarray, height: int) -> np.ndarray:
    """Take the rings from a field, an organised cloud's rows, or an order like KITTI's."""
    if (rings := varying_field(rows, "ring", "channel")) is not None:
        return rings
    if 4 <= height <= 256:
        return np.arange(len(rows)) * height // len(rows)
    turns, starts = np.arctan2(xyz[:, 1], xyz[:, 0]) / (2 * np.pi) % 1, np.zeros(len(rows), int)
    starts[~np.isnan(turns)] = np.diff(turns[~np.isnan(turns)], prepend=0) < -0.6
    if len(rows) > 1000 and not 4 <= starts.sum() < 256:
        raise ValueError("The model needs rings. Have the driver publish a `ring` field.")
    return starts.cumsum()


def main() -> None:
    import rclpy.executors
    from rclpy.qos import QoSProfile, ReliabilityPolicy
    from sensor_msgs.msg import PointCloud2, PointField

    rclpy.init()
    node = rclpy.create_node("ringvox", automatically_declare_parameters_from_overrides=True)
    options = {name: node.get_parameter(name).value for name in OPTIONS if node.has_parameter(name)}
    labeller = Labeller(node.get_parameter_or("model").value or "model.onnx", **options)
    topics = "labelled_points", "occupied_voxels"
    publishers = {topic: node.create_publisher(PointCloud2, topic, 1) for topic in topics}
    fields = [
        PointField(name=name, offset=4 * n, datatype=7 if kind == "<f4" else 6, count=1)
        for n, (name, kind) in enumerate(FIELDS)
    ]

    def label(cloud: PointCloud2) -> None:
        try:
            for topic, rows in labeller(cloud).items():
                message = PointCloud2(header=cloud.header, height=1, width=len(rows), fields=fields)
                message.point_step, message.row_step = rows.itemsize, rows.nbytes
                message.data = array("B", rows.tobytes())
                publishers[topic].publish(message)
        except ValueError as error:
            node.get_logger().error(str(error), throttle_duration_sec=5)

    # With a depth of 1, a new scan replaces one that is still waiting.
    latest = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
    node.create_subscription(PointCloud2, "points", label, latest)
    try:
        rclpy.spin(node)
    except (KeyboardInterrupt, rclpy.executors.ExternalShutdownException):
        rclpy.try_shutdown()


if __name__ == "__main__":
    sys.tracebacklimit = 0  # a wrong parameter needs only its message
    main()
