"""The sample in the layouts of nuScenes-mini, lidarseg and its grids: a street a scene."""

import json
import uuid
from collections import defaultdict
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import NDArray
from PIL import Image

from ringvox.datasets.nuscenes.benchmarks import OCCUPANCY_READERS
from ringvox.datasets.nuscenes.classes import EGO_FROM_LIDAR, NUSCENES
from ringvox.datasets.nuscenes.index import KeyFrame
from ringvox.datasets.nuscenes.lidarseg import NuScenesReader
from ringvox.datasets.nuscenes.tables import MINI_SCENES
from ringvox.datasets.reader import SYNTHETIC_MARKER
from ringvox.datasets.synthetic.street import Street
from ringvox.geometry import apply_pose
from ringvox.io.binary import to_classes
from ringvox.io.files import write_file
from ringvox.structures import NOISE, Occupancy

Record = dict[str, Any]

_VERSION = "v1.0-mini"
_TICKS, _KEY_TICKS, _TICK = 15, (4, 9), 0.1  # scans in a scene, the key frames, and seconds apart
_IMAGE_SIZE = (160, 90)
_INTRINSICS = np.array([[110.0, 0, 80], [0, 110, 45], [0, 0, 1]])
# In the order of their raw ids.
_CATEGORIES = """
    noise animal human.pedestrian.adult human.pedestrian.child human.pedestrian.construction_worker
    human.pedestrian.personal_mobility human.pedestrian.police_officer human.pedestrian.stroller
    human.pedestrian.wheelchair movable_object.barrier movable_object.debris
    movable_object.pushable_pullable movable_object.trafficcone static_object.bicycle_rack
    vehicle.bicycle vehicle.bus.bendy vehicle.bus.rigid vehicle.car vehicle.construction
    vehicle.emergency.ambulance vehicle.emergency.police vehicle.motorcycle vehicle.trailer
    vehicle.truck flat.driveable_surface flat.other flat.sidewalk flat.terrain static.manmade
    static.other static.vegetation vehicle.ego
""".split()  # noqa: SIM905
_CAMERA_YAWS = {
    "CAM_FRONT": 0,
    "CAM_FRONT_LEFT": 55,
    "CAM_BACK_LEFT": 110,
    "CAM_BACK": 180,
    "CAM_BACK_RIGHT": -110,
    "CAM_FRONT_RIGHT": -55,
}


def _pose(translation: tuple[float, float, float], yaw: float, roll: float = 0) -> NDArray:
    pose = np.eye(4)
    pose[:3, :3] = scipy.spatial.transform.Rotation.from_euler(
        "xz", [roll, yaw], degrees=True
    ).as_matrix()
    pose[:3, 3] = translation
    return pose


# From each sensor's frame to the vehicle's. The LiDAR has y forward; a camera has z forward.
_MOUNTS = {"LIDAR_TOP": np.array(EGO_FROM_LIDAR)} | {
    channel: _pose((1.0, 0, 1.5), yaw - 90, roll=-90) for channel, yaw in _CAMERA_YAWS.items()
}


def write(folder: Path, columns: int = 540) -> None:
    """Write `folder/nuscenes`, and beside it the labels of each occupancy benchmark."""
    writer = _Writer(folder, columns)
    for index, name in enumerate(_CATEGORIES):
        writer.add("category", name=name, description="", index=index)
    for number, name in enumerate(chain(*MINI_SCENES.values())):
        writer.add_scene(number, name)
    writer.finish()


class _Writer:
    def __init__(self, folder: Path, columns: int) -> None:
        self.root, self.columns = folder / "nuscenes", columns
        self.tables: dict[str, list[Record]] = defaultdict(list)
        self.log = self.add("log", logfile="synthetic", vehicle="", date_captured="", location="")
        self.calibrations = {}
        for channel, mount in _MOUNTS.items():
            camera = channel in _CAMERA_YAWS
            sensor = self.add("sensor", channel=channel, modality="camera" if camera else "lidar")
            self.calibrations[channel] = self.add(
                "calibrated_sensor",
                sensor_token=sensor["token"],
                camera_intrinsic=_INTRINSICS.tolist() if camera else [],
                **_pose_fields(mount),
            )

    def add(self, table: str, **fields: Any) -> Record:
        token = uuid.uuid5(uuid.NAMESPACE_OID, f"{table}/{len(self.tables[table])}").hex
        self.tables[table].append({"token": token, **fields})
        return self.tables[table][-1]

    def add_scene(self, number: int, name: str) -> None:
        street = Street(np.random.default_rng([1, number]))
        scene = self.add("scene", name=name, description="synthetic", log_token=self.log["token"])
        start = 1_600_000_000 + 100 * number
        world_from_street = _pose((400.0 + 90 * number, 1100.0, 0), yaw=37.0 * number)
        samples = {
            tick: self.add(
                "sample", scene_token=scene["token"], timestamp=round((start + tick * _TICK) * 1e6)
            )
            for tick in _KEY_TICKS
        }
        chains: dict[str, list[Record]] = defaultdict(list)

        def capture(channel: str, tick: int, delay: float = 0) -> tuple[Record, NDArray]:
            """A sample_data record, and the sensor's pose in the street at its own time."""
            seconds, key, camera = tick * _TICK + delay, tick in samples, channel in _CAMERA_YAWS
            stamp, vehicle = round((start + seconds) * 1e6), street.vehicle_pose(seconds)
            ego = self.add("ego_pose", timestamp=stamp, **_pose_fields(world_from_street @ vehicle))
            file = f"{name}__{channel}__{stamp}.{'jpg' if camera else 'pcd.bin'}"
            record = self.add(
                "sample_data",
                sample_token=samples[next((t for t in samples if t >= tick), max(samples))][
                    "token"
                ],
                ego_pose_token=ego["token"],
                calibrated_sensor_token=self.calibrations[channel]["token"],
                timestamp=stamp,
                is_key_frame=key,
                fileformat="jpg" if camera else "pcd",
                width=_IMAGE_SIZE[0] * camera,
                height=_IMAGE_SIZE[1] * camera,
                filename=f"{'samples' if key else 'sweeps'}/{channel}/{file}",
            )
            chains[channel].append(record)
            return record, vehicle @ _MOUNTS[channel]

        lidar = [capture("LIDAR_TOP", tick) for tick in range(_TICKS)]
        surveyed = [self._write_scan(street, record, pose) for record, pose in lidar]
        xyz, labels = (torch.cat(column) for column in zip(*surveyed, strict=True))
        for tick in samples:
            record, pose = lidar[tick]
            self._write_occupancy(scene, record, apply_pose(np.linalg.inv(pose), xyz), labels)
            for order, channel in enumerate(_CAMERA_YAWS):
                record, pose = capture(channel, tick, delay=0.008 * order)
                image = Image.fromarray(street.photograph(pose, _INTRINSICS, _IMAGE_SIZE))
                image.save(_new_file(self.root / record["filename"]))

        in_order = list(samples.values())
        for linked in (in_order, *chains.values()):
            linked[0]["prev"] = linked[-1]["next"] = ""
            for earlier, later in pairwise(linked):
                earlier["next"], later["prev"] = later["token"], earlier["token"]
        scene["first_sample_token"], scene["last_sample_token"] = (
            in_order[0]["token"],
            in_order[-1]["token"],
        )
        scene["nbr_samples"] = len(samples)

    def _write_scan(
        self, street: Street, record: Record, pose: NDArray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Also gives the points in the street's frame, and their classes."""
        sensor = NuScenesReader.sensor
        scan = street.scan(pose, np.linspace(*sensor.elevation, sensor.beams), self.columns)
        intensity = (scan.reflectivity * sensor.max_intensity).round()
        points = np.column_stack([scan.xyz, intensity, scan.ring]).astype("<f4")
        write_file(self.root / record["filename"], points.tobytes())
        if record["is_key_frame"]:
            token = record["token"]
            file = f"lidarseg/{_VERSION}/{token}_lidarseg.bin"
            self.add("lidarseg", token=token, sample_data_token=token, filename=file)
            write_file(self.root / file, scan.nuscenes_ids.astype(np.uint8).tobytes())
        classes = to_classes(scan.nuscenes_ids, NUSCENES, self.root, remedy="")
        return apply_pose(pose, torch.from_numpy(scan.xyz)), classes

    def _write_occupancy(
        self, scene: Record, record: Record, xyz: torch.Tensor, labels: torch.Tensor
    ) -> None:
        """As the benchmarks' labels start out: all of the scene's scans, superimposed."""
        labels = labels.masked_fill(labels == 0, NOISE)
        scan = record["sample_token"], record["token"], Path(record["filename"]).name
        frame = KeyFrame(*scan, scene["token"], scene["name"], split="", row=0, number=0)
        for reader in OCCUPANCY_READERS:
            grid, pose = reader.label_space.grid, reader.label_space.grid_from_lidar
            assert grid is not None
            placed = apply_pose(np.array(pose), xyz) if pose else xyz
            path = self.root.parent / reader.folder_names[0] / reader.label_file(frame)
            reader.write_labels(path, Occupancy.from_points(grid, placed, labels))

    def finish(self) -> None:
        self.add(
            "map",
            category="semantic_prior",
            filename="maps/blank.png",
            log_tokens=[self.log["token"]],
        )
        Image.new("L", (8, 8)).save(_new_file(self.root / "maps" / "blank.png"))
        for table in {*self.tables, "attribute", "visibility", "instance", "sample_annotation"}:
            write_file(self.root / _VERSION / f"{table}.json", json.dumps(self.tables[table]))
        (self.root / SYNTHETIC_MARKER).write_text("Generated by ringvox. This is not nuScenes.\n")


def _pose_fields(pose: NDArray) -> Record:
    quaternion = np.roll(
        scipy.spatial.transform.Rotation.from_matrix(pose[:3, :3]).as_quat(), 1
    )  # w first
    return {"translation": pose[:3, 3].tolist(), "rotation": quaternion.tolist()}


def _new_file(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
