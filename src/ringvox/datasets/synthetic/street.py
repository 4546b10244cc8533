"""A random street of boxes, cylinders and ellipsoids. It runs along x; the road is at z = 0."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ringvox.datasets.synthetic.raycast import BOX, CYLINDER, ELLIPSOID, Hits, cast
from ringvox.structures import Colour

_HALF_LENGTH = 70.0
_KERB = 0.15


@dataclass(frozen=True)
class Material:
    kitti_id: int  # raw label ids
    nuscenes_id: int
    reflectivity: float
    colour: Colour
    roughness: float = 0.01  # metres of scatter along the ray


MATERIALS = {
    "road": Material(40, 24, 0.2, (70, 70, 75)),
    "parking": Material(44, 24, 0.08, (45, 45, 50)),
    "sidewalk": Material(48, 26, 0.32, (160, 155, 150)),
    "grass": Material(72, 27, 0.45, (90, 140, 60), 0.04),
    "building": Material(50, 28, 0.3, (180, 150, 120)),
    "fence": Material(51, 28, 0.15, (120, 90, 60), 0.03),
    "leaves": Material(70, 30, 0.4, (40, 110, 40), 0.15),
    "trunk": Material(71, 30, 0.25, (90, 60, 30)),
    "pole": Material(80, 28, 0.5, (130, 130, 140)),
    "sign": Material(81, 28, 0.9, (220, 40, 40)),
    "car": Material(10, 17, 0.1, (40, 70, 170)),
    "truck": Material(18, 23, 0.6, (220, 220, 220)),
    "bus": Material(13, 16, 0.75, (230, 180, 30)),
    "person": Material(30, 2, 0.18, (200, 120, 100), 0.03),
    "barrier": Material(52, 9, 0.7, (240, 130, 30)),
    "litter": Material(99, 10, 0.35, (110, 110, 90), 0.05),  # ignored by every benchmark
}


@dataclass(frozen=True)
class LidarScan:
    xyz: NDArray[np.float64]  # (N, 3) in the sensor's frame, ring after ring
    reflectivity: NDArray[np.float64]  # (N,) in [0, 1]
    ring: NDArray[np.int64]
    kitti_ids: NDArray[np.int64]
    nuscenes_ids: NDArray[np.int64]
    solid: NDArray[np.int64]  # which of the street's solids each point is on


class Street:
    """Everything in it stands still; only the sensor moves."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self._solids: list[tuple[float, ...]] = []
        self._materials: list[Material] = []
        self._kerb = rng.uniform(5.5, 7.5)  # its distance from the centre line
        self._add("road", BOX, 0, 0, -1, (2 * _HALF_LENGTH, 2 * self._kerb, 1))
        for side in (-1, 1):
            self._add_roadside(side)
            self._add("building", BOX, side * _HALF_LENGTH, 0, 0, (4, 80, 12))
        self.solids = np.array(self._solids)
        self.reflectivities = self._per_solid("reflectivity") * rng.uniform(
            0.85, 1.15, len(self.solids)
        )
        self._speed, self._heading = rng.uniform(6, 10), rng.uniform(-0.08, 0.08)

    def vehicle_pose(self, seconds: float) -> NDArray[np.float64]:
        """(4, 4) from the vehicle's frame (x forward, on the road) to the street's."""
        yaw, distance = self._heading * (1 - seconds), self._speed * seconds
        pose = np.eye(4)
        pose[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
        pose[:2, 3] = distance - 8, distance * self._heading * (1 - seconds / 2) - 1
        return pose

    def scan(self, pose: NDArray, elevations: NDArray, columns: int) -> LidarScan:
        """One sweep of a LiDAR at `pose`, with a beam at each of `elevations` (degrees)."""
        yaws = (np.arange(columns) + 0.5) * 2 * np.pi / columns
        pitch, yaw = (a.ravel() for a in np.meshgrid(np.radians(elevations), yaws, indexing="ij"))
        rays = np.stack(
            [np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], 1
        )
        hits = self._cast(pose, rays)
        returned = np.flatnonzero(hits.solid >= 0)
        solid = hits.solid[returned]
        distance = self.rng.normal(hits.distance[returned], self._per_solid("roughness")[solid])
        return LidarScan(
            rays[returned] * distance[:, None],
            self.rng.normal(self.reflectivities[solid], 0.04).clip(0, 1),
            returned // columns,
            self._per_solid("kitti_id")[solid],
            self._per_solid("nuscenes_id")[solid],
            solid,
        )

    def photograph(self, pose: NDArray, intrinsics: NDArray, size: tuple[int, int]) -> NDArray:
        """(height, width, 3) uint8 from a camera with x right, y down and z forward."""
        u, v = np.meshgrid(np.arange(size[0]), np.arange(size[1]))
        rays = np.stack([u, v, np.ones_like(u)], -1).reshape(-1, 3) @ np.linalg.inv(intrinsics).T
        hits = self._cast(pose, rays / np.linalg.norm(rays, axis=1, keepdims=True))
        haze = np.where(hits.solid < 0, 1, hits.distance / 200)[:, None]
        pixels = (1 - haze) * self._per_solid("colour")[hits.solid] + haze * np.array(
            [170, 200, 240]
        )
        return pixels.reshape(size[1], size[0], 3).astype(np.uint8)

    def _cast(self, pose: NDArray, rays: NDArray) -> Hits:
        return cast(pose[:3, 3], rays @ pose[:3, :3].T, self.solids, reach=80.0)

    def _per_solid(self, field: str) -> NDArray:
        return np.array([getattr(material, field) for material in self._materials])

    def _add(
        self,
        material: str,
        shape: int,
        x: float,
        y: float,
        base: float,
        size: tuple[float, float, float],
    ) -> None:
        self._solids.append((shape, x, y, base + size[2] / 2, *(length / 2 for length in size)))
        self._materials.append(MATERIALS[material])

    def _spots(self, least_gap: float, greatest_gap: float) -> list[float]:
        gaps = self.rng.uniform(least_gap, greatest_gap, int(2 * _HALF_LENGTH / least_gap))
        return [x for x in gaps.cumsum() - _HALF_LENGTH if x < _HALF_LENGTH]

    def _add_roadside(self, side: int) -> None:
        add, uniform, kerb, length = self._add, self.rng.uniform, self._kerb, 2 * _HALF_LENGTH
        lawn = kerb + uniform(2, 3.5)
        houses = lawn + uniform(5, 9)
        add("sidewalk", BOX, 0, side * (kerb + lawn) / 2, -1, (length, lawn - kerb, 1 + _KERB))
        add("grass", BOX, 0, side * (lawn + 20), -1, (length, 40, 1 + _KERB))
        for x in self._spots(30, 50):
            add("parking", BOX, x, side * (kerb - 1.1), 0, (uniform(10, 20), 2.2, 0.01))
        for x in self._spots(14, 22):
            size = (uniform(9, 14), 10, uniform(6, 12))
            add("building", BOX, x, side * (houses + uniform(5, 7)), 0, size)
        for x in self._spots(18, 35):
            add("fence", BOX, x, side * (lawn + 0.3), 0, (uniform(4, 9), 0.1, uniform(1.1, 1.6)))
        for x in self._spots(8, 18):
            y, height, crown = side * (lawn + uniform(1.5, 3)), uniform(2, 3), uniform(3, 5)
            add("trunk", CYLINDER, x, y, 0, (0.5, 0.5, height + 1))
            add("leaves", ELLIPSOID, x, y, height, (crown, crown, crown))
            add("leaves", ELLIPSOID, x + uniform(2, 5), y, -0.4, (uniform(1.5, 3.5), 1.8, 1.9))
        for x in self._spots(10, 22):
            add("pole", CYLINDER, x, side * (kerb + 0.4), 0, (0.2, 0.2, uniform(3, 6)))
            add("sign", BOX, x, side * (kerb + 0.4), 1.7, (0.25, 0.8, 0.7))
        for x in self._spots(6, 18):
            add("person", ELLIPSOID, x, side * uniform(kerb + 0.8, lawn), _KERB, (0.5, 0.6, 1.8))
        for x in self._spots(20, 40):
            add("litter", ELLIPSOID, x, side * (lawn - 0.4), 0, (0.7, 0.6, 0.8))
        for x in self._spots(10, 16):
            self._add_parked(x, side * (kerb - 1.2))

    def _add_parked(self, x: float, y: float) -> None:
        kind = self.rng.choice(["car", "truck", "bus", "barrier"], p=[0.55, 0.15, 0.12, 0.18])
        if kind == "car":
            self._add("car", BOX, x, y, 0.2, (self.rng.uniform(3.9, 4.7), 1.8, 0.7))
            self._add("car", ELLIPSOID, x - 0.2, y, 0.3, (3.2, 1.7, 1.25))
        else:
            size = {"truck": (6, 2.2, 2.5), "bus": (9.5, 2.4, 3), "barrier": (5, 0.4, 0.8)}[kind]
            self._add(str(kind), BOX, x, y, 0.2, size)
