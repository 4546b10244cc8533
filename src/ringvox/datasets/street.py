"""A random street of simple solids, ray-cast into the scans and images of the generated sample."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ringvox.jit import cached_jit
from ringvox.structures import Colour

BOX, CYLINDER, ELLIPSOID = 0, 2, 3  # each value is how many of the axes x, y, z are round

_HALF_LENGTH = 70.0  # metres, like all lengths here
_KERB_HEIGHT = 0.15
_SENSOR_RANGE = 80.0
_HAZE_DISTANCE = 200  # at which a solid would have the sky's colour
_SKY = (170, 200, 240)
_REFLECTIVITY_NOISE = 0.04


@dataclass(frozen=True)
class Material:
    """A solid's raw label id in each dataset, and how it looks to a LiDAR and a camera."""

    kitti_id: int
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
    """The N returns of one ray-cast sweep, with their raw label ids."""

    xyz: NDArray[np.float64]  # (N, 3) in the sensor's frame, ring after ring
    reflectivity: NDArray[np.float64]  # (N,) in [0, 1]
    ring: NDArray[np.int64]
    kitti_ids: NDArray[np.int64]
    nuscenes_ids: NDArray[np.int64]
    solid: NDArray[np.int64]  # which of the street's solids each point is on


class Hits(NamedTuple):
    """The first solid that each of N rays meets."""

    distance: NDArray[np.float64]  # (N,) metres
    solid: NDArray[np.int64]  # (N,) -1 for a miss


class Street:
    """A random street along x, with its road at z = 0. Only the sensor moves in it."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self._solids: list[tuple[float, ...]] = []
        self._materials: list[Material] = []
        self._kerb = rng.uniform(5.5, 7.5)  # the kerb's distance from the centre line
        self._add("road", BOX, 0, 0, -1, (2 * _HALF_LENGTH, 2 * self._kerb, 1))
        for side in (-1, 1):
            self._add_roadside(side)
            self._add("building", BOX, side * _HALF_LENGTH, 0, 0, (4, 80, 12))
        self.solids = np.array(self._solids)
        variation = rng.uniform(0.85, 1.15, len(self.solids))
        self.reflectivities = self._per_solid("reflectivity") * variation
        self._speed = rng.uniform(6, 10)
        self._heading = rng.uniform(-0.08, 0.08)

    def vehicle_pose(self, seconds: float) -> NDArray[np.float64]:
        """Return the (4, 4) pose from the vehicle (x forward, z = 0 on the road) to the street."""
        yaw = self._heading * (1 - seconds)
        distance = self._speed * seconds
        pose = np.eye(4)
        pose[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
        pose[:2, 3] = distance - 8, distance * self._heading * (1 - seconds / 2) - 1
        return pose

    def scan(self, pose: NDArray, elevations: NDArray, columns: int) -> LidarScan:
        """Simulate a LiDAR at `pose`, with `columns` rays at each of `elevations` (degrees)."""
        yaws = (np.arange(columns) + 0.5) * 2 * np.pi / columns
        pitch, yaw = (a.ravel() for a in np.meshgrid(np.radians(elevations), yaws, indexing="ij"))
        planar = np.cos(pitch)
        rays = np.stack([planar * np.cos(yaw), planar * np.sin(yaw), np.sin(pitch)], 1)
        hits = self._cast(pose, rays)
        returned = np.flatnonzero(hits.solid >= 0)
        solid = hits.solid[returned]
        distance = self.rng.normal(hits.distance[returned], self._per_solid("roughness")[solid])
        return LidarScan(
            rays[returned] * distance[:, None],
            self.rng.normal(self.reflectivities[solid], _REFLECTIVITY_NOISE).clip(0, 1),
            returned // columns,
            self._per_solid("kitti_id")[solid],
            self._per_solid("nuscenes_id")[solid],
            solid,
        )

    def photograph(self, pose: NDArray, intrinsics: NDArray, size: tuple[int, int]) -> NDArray:
        """Render (height, width, 3) uint8 RGB from a camera with x right, y down and z forward."""
        u, v = np.meshgrid(np.arange(size[0]), np.arange(size[1]))
        rays = np.stack([u, v, np.ones_like(u)], -1).reshape(-1, 3) @ np.linalg.inv(intrinsics).T
        hits = self._cast(pose, rays / np.linalg.norm(rays, axis=1, keepdims=True))
        haze = np.where(hits.solid < 0, 1, hits.distance / _HAZE_DISTANCE)[:, None]
        pixels = (1 - haze) * self._per_solid("colour")[hits.solid] + haze * np.array(_SKY)
        return pixels.reshape(size[1], size[0], 3).astype(np.uint8)

    def _cast(self, pose: NDArray, rays: NDArray) -> Hits:
        return cast(pose[:3, 3], rays @ pose[:3, :3].T, self.solids, _SENSOR_RANGE)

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
        """Add a solid that is centred on (x, y), with its bottom at the height `base`."""
        self._solids.append((shape, x, y, base + size[2] / 2, *(length / 2 for length in size)))
        self._materials.append(MATERIALS[material])

    def _positions(self, least_gap: float, greatest_gap: float) -> list[float]:
        """Draw positions along the whole street, with random gaps between them."""
        gaps = self.rng.uniform(least_gap, greatest_gap, int(2 * _HALF_LENGTH / least_gap))
        return [x for x in gaps.cumsum() - _HALF_LENGTH if x < _HALF_LENGTH]

    def _add_roadside(self, side: int) -> None:
        """Furnish the left (1) or the right (-1) side of the road."""
        add = self._add
        uniform = self.rng.uniform
        length = 2 * _HALF_LENGTH
        kerb = self._kerb
        lawn = kerb + uniform(2, 3.5)
        houses = lawn + uniform(5, 9)
        add(
            "sidewalk",
            BOX,
            0,
            side * (kerb + lawn) / 2,
            -1,
            (length, lawn - kerb, 1 + _KERB_HEIGHT),
        )
        add("grass", BOX, 0, side * (lawn + 20), -1, (length, 40, 1 + _KERB_HEIGHT))
        for x in self._positions(30, 50):
            add("parking", BOX, x, side * (kerb - 1.1), 0, (uniform(10, 20), 2.2, 0.01))
        for x in self._positions(14, 22):
            size = (uniform(9, 14), 10, uniform(6, 12))
            add("building", BOX, x, side * (houses + uniform(5, 7)), 0, size)
        for x in self._positions(18, 35):
            add("fence", BOX, x, side * (lawn + 0.3), 0, (uniform(4, 9), 0.1, uniform(1.1, 1.6)))
        for x in self._positions(8, 18):
            y = side * (lawn + uniform(1.5, 3))
            height = uniform(2, 3)
            crown = uniform(3, 5)
            add("trunk", CYLINDER, x, y, 0, (0.5, 0.5, height + 1))
            add("leaves", ELLIPSOID, x, y, height, (crown, crown, crown))
            add("leaves", ELLIPSOID, x + uniform(2, 5), y, -0.4, (uniform(1.5, 3.5), 1.8, 1.9))
        for x in self._positions(10, 22):
            add("pole", CYLINDER, x, side * (kerb + 0.4), 0, (0.2, 0.2, uniform(3, 6)))
            add("sign", BOX, x, side * (kerb + 0.4), 1.7, (0.25, 0.8, 0.7))
        for x in self._positions(6, 18):
            add(
                "person",
                ELLIPSOID,
                x,
                side * uniform(kerb + 0.8, lawn),
                _KERB_HEIGHT,
                (0.5, 0.6, 1.8),
            )
        for x in self._positions(20, 40):
            add("litter", ELLIPSOID, x, side * (lawn - 0.4), 0, (0.7, 0.6, 0.8))
        for x in self._positions(10, 16):
            self._add_parked(x, side * (kerb - 1.2))

    def _add_parked(self, x: float, y: float) -> None:
        kind = self.rng.choice(["car", "truck", "bus", "barrier"], p=[0.55, 0.15, 0.12, 0.18])
        if kind == "car":
            self._add("car", BOX, x, y, 0.2, (self.rng.uniform(3.9, 4.7), 1.8, 0.7))
            self._add("car", ELLIPSOID, x - 0.2, y, 0.3, (3.2, 1.7, 1.25))
        else:
            size = {"truck": (6, 2.2, 2.5), "bus": (9.5, 2.4, 3), "barrier": (5, 0.4, 0.8)}[kind]
            self._add(str(kind), BOX, x, y, 0.2, size)


def cast(origin: NDArray, rays: NDArray, solids: NDArray, reach: float) -> Hits:
    """Find the first axis-aligned solid that each ray from `origin` meets within `reach`.

    `rays` are (N, 3) unit vectors, and `solids` are (S, 7): shape, centre and half size.
    """
    # In each solid's own units, it is the unit cube, cylinder or sphere.
    scales = 1 / solids[:, 4:]
    starts = (origin - solids[:, 1:4]) * scales
    return Hits(*_first_hits(starts, scales, solids[:, 0].astype(np.int64), rays, float(reach)))


@cached_jit(error_model="numpy")
def _first_hits(
    starts: NDArray, scales: NDArray, round_axes: NDArray, rays: NDArray, reach: float
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Clip each ray to each solid's cube, and then to its round surface, if it has one."""
    distances = np.full(len(rays), reach)
    solids = np.full(len(rays), -1)
    for ray in range(len(rays)):
        for solid in range(len(starts)):
            enter, leave = 0.0, distances[ray]
            a, b, c = 0.0, 0.0, -1.0  # the round surface is at a t^2 + 2 b t + c = 0
            for axis in range(3):
                start, step = starts[solid, axis], rays[ray, axis] * scales[solid, axis]
                near, far = (-1 - start) / step, (1 - start) / step
                enter, leave = max(enter, min(near, far)), min(leave, max(near, far))
                if enter >= leave:
                    break
                if axis < round_axes[solid]:
                    a, b, c = a + step * step, b + start * step, c + start * start
            if enter < leave and a > 0:
                root = math.sqrt(max(b * b - a * c, 0.0))
                enter, leave = max(enter, (-b - root) / a), min(leave, (-b + root) / a)
            if enter < leave:
                distances[ray], solids[ray] = enter, solid
    return distances, solids
