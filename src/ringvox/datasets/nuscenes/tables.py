"""The nuScenes tables, with an error that names the damaged one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ringvox.errors import DataError
from ringvox.io.documents import read_json

SENSOR_TABLES = ["sensor", "calibrated_sensor", "ego_pose", "scene", "sample", "sample_data"]
MINI_SCENES = {
    "mini_train": [f"scene-{n:04d}" for n in (61, 553, 655, 757, 796, 1077, 1094, 1100)],
    "mini_val": ["scene-0103", "scene-0916"],
}
_REMEDY = "Unpack the metadata download again."


def read_table(folder: Path, name: str) -> list[dict[str, Any]]:
    path = folder / f"{name}.json"
    try:
        return read_json(path)
    except (FileNotFoundError, ValueError):
        raise DataError(f"{path} is missing or damaged. {_REMEDY}") from None


@contextmanager
def whole_tables(folder: Path) -> Iterator[None]:
    """Inside it, a token or field that the tables lack is their fault."""
    try:
        yield
    except KeyError as error:
        raise DataError(
            f"The tables in {folder} refer to {error}, which they lack. {_REMEDY}"
        ) from None


def official_scenes(version: str) -> dict[str, list[str]]:
    """The names of the scenes in each split. The test version has no others."""
    if version != "v1.0-trainval":
        return MINI_SCENES if version == "v1.0-mini" else {}
    try:
        from nuscenes.utils.splits import train, val
    except ImportError:
        raise DataError(
            "The train and val splits are listed in nuscenes-devkit, whose pin on numpy keeps pip "
            "from installing it on Python 3.13. It runs there all the same: "
            "pip install --no-deps nuscenes-devkit"
        ) from None
    return {"train": train, "val": val}
