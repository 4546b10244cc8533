"""Writes the generated sample as nuScenes-mini, with labels and a street for each scene."""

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
from torch import Tensor

from ringvox.datasets.nuscenes.classes import EGO_FROM_LIDAR, NUSCENES
from ringvox.datasets.nuscenes.drive import MINI_SCENES, KeyFrame, NuScenesDrive
from ringvox.datasets.nuscenes.occupancy import OCCUPANCY_READERS
from ringvox.datasets.reader import SYNTHETIC_MARKER
from ringvox.datasets.street import Street
from ringvox.geometry import apply_pose
from ringvox.io.binary import to_classes
from ringvox.io.files import write_file
from ringvox.structures import NOISE, Occupancy

Record = dict[str, Any]

_VERSION = "v1.0-mini"
_TICKS = 15  # LiDAR scans in a scene
_KEY_TICKS = (4, 9)  # the scans that are key frames
_TICK = 0.1  # seconds from one scan to the next
_CAMERA_DELAY = 0.008  # seconds from one camera's image to the next one's
_IMAGE_SIZE = (160, 90)  # width and height
_INTRINSICS = np.array([[110.0, 0, 80], [0, 110, 45], [0, 0, 1]])
# lidarseg's categories, in the order of their raw ids.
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
    """Make a (4, 4) pose that rolls about x and then yaws about z, both in degrees."""
    rotation = scipy.spatial.transform.Rotation.from_euler("xz", [roll, yaw], degrees=True)
    pose = np.eye(4)
    pose[:3, :3] = rotation.as_matrix()
    pose[:3, 3] = translation
    return pose


# From each sensor's frame to the vehicle's. The LiDAR has y forward; a camera has z forward.
_MOUNTS = {"LIDAR_TOP": np.array(EGO_FROM_LIDAR)} | {
    channel: _pose((1.0, 0, 1.5), yaw - 90, roll=-90) for channel, yaw in _CAMERA_YAWS.items()
}


def write(folder: Path, columns: int = 540) -> None:
    """Write the sample as `folder/nuscenes`, and each occupancy benchmark's labels beside it.

    A scan has `columns` rays in each ring.
    """
    writer = _Writer(folder, columns)
    for index, name in enumerate(_CATEGORIES):
        writer.add("category", name=name, description="", index=index)
    for number, name in enumerate(chain(*MINI_SCENES.values())):
        writer.add_scene(number, name)
    writer.finish()


class _Writer:
    """Writes each scene's scans, images and labels, and collects the tables' records."""

    def __init__(self, folder: Path, columns: int) -> None:
        self.root = folder / "nuscenes"
        self.columns = columns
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
        """Append a record to a table, with a token that depends only on its position."""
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
        by_channel: dict[str, list[Record]] = defaultdict(list)

        def capture(channel: str, tick: int, delay: float = 0) -> tuple[Record, NDArray]:
            """Add a sample_data record. Returns it and the sensor's pose in the street."""
            seconds = tick * _TICK + delay
            stamp = round((start + seconds) * 1e6)
            vehicle = street.vehicle_pose(seconds)
            is_key = tick in samples
            is_camera = channel in _CAMERA_YAWS
            width, height = _IMAGE_SIZE if is_camera else (0, 0)
            sample = samples[next((each for each in samples if each >= tick), max(samples))]
            ego = self.add("ego_pose", timestamp=stamp, **_pose_fields(world_from_street @ vehicle))
            file = f"{name}__{channel}__{stamp}.{'jpg' if is_camera else 'pcd.bin'}"
            record = self.add(
                "sample_data",
                sample_token=sample["token"],
                ego_pose_token=ego["token"],
                calibrated_sensor_token=self.calibrations[channel]["token"],
                timestamp=stamp,
                is_key_frame=is_key,
                fileformat="jpg" if is_camera else "pcd",
                width=width,
                height=height,
                filename=f"{'samples' if is_key else 'sweeps'}/{channel}/{file}",
            )
            by_channel[channel].append(record)
            return record, vehicle @ _MOUNTS[channel]

        lidar = [capture("LIDAR_TOP", tick) for tick in range(_TICKS)]
        labelled = [self._write_scan(street, record, pose) for record, pose in lidar]
        xyz, labels = (torch.cat(column) for column in zip(*labelled, strict=True))
        for tick in samples:
            record, pose = lidar[tick]
            self._write_occupancy(scene, record, apply_pose(np.linalg.inv(pose), xyz), labels)
            for order, channel in enumerate(_CAMERA_YAWS):
                record, pose = capture(channel, tick, delay=_CAMERA_DELAY * order)
                image = Image.fromarray(street.photograph(pose, _INTRINSICS, _IMAGE_SIZE))
                image.save(_with_parents_made(self.root / record["filename"]))

        in_order = list(samples.values())
        for linked in (in_order, *by_channel.values()):
            linked[0]["prev"] = linked[-1]["next"] = ""
            for earlier, later in pairwise(linked):
                earlier["next"], later["prev"] = later["token"], earlier["token"]
        scene["first_sample_token"] = in_order[0]["token"]
        scene["last_sample_token"] = in_order[-1]["token"]
        scene["nbr_samples"] = len(samples)

    def _write_scan(self, street: Street, record: Record, pose: NDArray) -> tuple[Tensor, Tensor]:
        """Write a scan and a key frame's labels. Returns its points in the street, and classes."""
        sensor = NuScenesDrive.sensor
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

    def _write_occupancy(self, scene: Record, record: Record, xyz: Tensor, labels: Tensor) -> None:
        """Write a key frame's voxels for each benchmark, from the scene's points in its frame."""
        labels = labels.masked_fill(labels == 0, NOISE)
        scan = record["sample_token"], record["token"], Path(record["filename"]).name
        frame = KeyFrame(*scan, scene["token"], scene["name"], split="", row=0, number=0)
        for reader in OCCUPANCY_READERS:
            grid, pose = reader.label_space.grid, reader.label_space.grid_from_lidar
            assert grid is not None
            placed = apply_pose(np.array(pose), xyz) if pose else xyz
            folder = self.root.parent / reader.folder_names[0]
            reader.write_labels(folder, frame, Occupancy.from_points(grid, placed, labels))

    def finish(self) -> None:
        """Write the tables, a blank map for the devkit, and the marker."""
        self.add(
            "map",
            category="semantic_prior",
            filename="maps/blank.png",
            log_tokens=[self.log["token"]],
        )
        Image.new("L", (8, 8)).save(_with_parents_made(self.root / "maps" / "blank.png"))
        for table in {*self.tables, "attribute", "visibility", "instance", "sample_annotation"}:
            write_file(self.root / _VERSION / f"{table}.json", json.dumps(self.tables[table]))
        (self.root / SYNTHETIC_MARKER).write_text("Generated by ringvox. This is not nuScenes.\n")


def _pose_fields(pose: NDArray) -> Record:
    rotation = scipy.spatial.transform.Rotation.from_matrix(pose[:3, :3])
    quaternion = np.roll(rotation.as_quat(), 1)  # w first
    return {"translation": pose[:3, 3].tolist(), "rotation": quaternion.tolist()}


def _with_parents_made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
