"""Times the opening of generated nuScenes tables that have as many rows as trainval's."""

import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from measure import Bench, Row, in_new_process, peak_resident_bytes
from ringvox.datasets.nuscenes.drive import CAMERAS, load_index
from ringvox.errors import RingvoxError

_VERSION = "v1.0-trainval"
_SCENES = 850
_SAMPLES = 40  # in a scene
_BOXES = 34  # in a sample
_RADARS = [f"RADAR_{number}" for number in range(5)]
_CAPTURES = {"LIDAR_TOP": 10} | dict.fromkeys(CAMERAS, 6) | dict.fromkeys(_RADARS, 6)  # in a sample
_POSE = {
    "translation": [411.3039349319818, 1180.8903791765097, 0.0],
    "rotation": [0.5720320396729045, -0.0016977771610471, 0.011798001930183, -0.8201446642457809],
}


def reopening(bench: Bench) -> Iterator[Row]:
    """Opening generated nuScenes tables of trainval's size. Memory is the peak after imports."""
    if not find_spec("nuscenes"):
        yield {"skipped": "nuscenes-devkit is not installed"}
        return
    with tempfile.TemporaryDirectory() as folder:
        _write_tables(Path(folder))
        results = {
            way: in_new_process(_open, Path(folder), way)
            for way in ("ringvox, first time", "ringvox, again", "devkit")
        }
    if len({frames for _, _, frames in results.values()}) > 1:
        raise RingvoxError("The index and the devkit disagree on the key frames' files.")
    unit_time, unit_memory, _ = results["ringvox, again"]
    for way, (seconds, memory, _) in results.items():
        yield {
            "": way,
            "time": f"{seconds:.2f} s ({seconds / unit_time:.0f}x)",
            "memory": f"{memory / 1e9:.2f} GB ({memory / unit_memory:.0f}x)",
        }


def _open(root: Path, way: str) -> tuple[float, int, frozenset]:
    """Open the tables one way. Return the seconds, the added peak memory and the key frames."""
    from nuscenes import NuScenes

    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    before = peak_resident_bytes()
    start = time.perf_counter()
    if way == "devkit":
        devkit = NuScenes(_VERSION, str(root), verbose=False)
        files = {
            sample["token"]: devkit.get("sample_data", sample["data"]["LIDAR_TOP"])["filename"]
            for sample in devkit.sample
        }
    else:
        index = load_index(root, _VERSION)
        files = {token: index.filenames[f.row].decode() for token, f in index.key_frames.items()}
    return time.perf_counter() - start, peak_resident_bytes() - before, frozenset(files.items())


def _write_tables(root: Path) -> None:
    def write(table: str, records: Iterable[dict[str, Any]]) -> None:
        (root / _VERSION / f"{table}.json").write_text(json.dumps(list(records)))

    def token(number: int) -> str:
        return f"{number:032x}"

    def captures() -> Iterator[tuple[int, int, str, int, int]]:
        """Yield each capture's serial number, sensor, channel, sample and index in its scene."""
        serial = 0
        for scene in range(_SCENES):
            for sensor, (channel, per_sample) in enumerate(_CAPTURES.items()):
                for place in range(_SAMPLES * per_sample):
                    yield serial, sensor, channel, scene * _SAMPLES + place // per_sample, place
                    serial += 1

    (root / _VERSION).mkdir()
    (root / "map.png").touch()
    one = {"token": token(0)}
    sensors = list(enumerate(_CAPTURES))
    for table in ("attribute", "visibility", "log", "category"):
        write(table, [one | {"name": "vehicle.car"}])
    write("instance", [one | {"category_token": token(0)}])
    write("map", [one | {"filename": "map.png", "log_tokens": [token(0)]}])
    write("sensor", ({"token": token(n), "channel": name, "modality": ""} for n, name in sensors))
    lens = {"camera_intrinsic": [[1266.4, 0, 816.3], [0, 1266.4, 491.5], [0, 0, 1]]}
    write(
        "calibrated_sensor",
        ({"token": token(n), "sensor_token": token(n)} | lens | _POSE for n, _ in sensors),
    )
    write("scene", ({"token": token(n), "name": f"scene-{n:04d}"} for n in range(_SCENES)))
    samples = range(_SCENES * _SAMPLES)
    write(
        "sample",
        ({"token": token(n), "scene_token": token(n // _SAMPLES), "timestamp": n} for n in samples),
    )
    write("ego_pose", ({"token": token(n), "timestamp": 2**50 + n} | _POSE for n, *_ in captures()))
    write(
        "sample_data",
        (
            {
                "token": token(n),
                "sample_token": token(sample),
                "ego_pose_token": token(n),
                "calibrated_sensor_token": token(sensor),
                "timestamp": 2**50 + n,
                "fileformat": "pcd",
                "is_key_frame": place % _CAPTURES[channel] == 0,
                "height": 900,
                "width": 1600,
                "filename": f"sweeps/{channel}/{'log' * 10}__{channel}__{2**50 + n}.bin",
                "prev": token(n - 1) if place else "",
                "next": token(n + 1) if place + 1 < _SAMPLES * _CAPTURES[channel] else "",
            }
            for n, sensor, channel, sample, place in captures()
        ),
    )
    box = dict.fromkeys(["instance_token", "visibility_token", "prev", "next"], token(0)) | _POSE
    box |= {"attribute_tokens": [token(0)], "size": [1.9, 4.6, 1.7], "num_lidar_pts": 9}
    boxes = range(len(samples) * _BOXES)
    write(
        "sample_annotation",
        ({"token": token(n), "sample_token": token(n // _BOXES)} | box for n in boxes),
    )
