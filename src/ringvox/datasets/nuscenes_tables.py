"""The nuScenes tables, with an error that names the damaged one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ringvox.errors import DataError

SENSOR_TABLES = ["sensor", "calibrated_sensor", "ego_pose", "scene", "sample", "sample_data"]
_REMEDY = "Unpack the metadata download again."


def read_table(folder: Path, name: str) -> list[dict[str, Any]]:
    path = folder / f"{name}.json"
    try:
        return json.loads(path.read_bytes())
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


def open_sensor_tables(root: Path, version: str) -> Any:
    """The devkit's database without its maps and boxes, which are slow and may be absent."""
    from nuscenes import NuScenes

    class SensorTables(NuScenes):
        def __init__(self) -> None:
            self.dataroot, self.version, self.table_names = str(root), version, SENSOR_TABLES
            self.sample_annotation: list = []
            self.log: list = []
            self.map: list = [{"log_tokens": []}]
            for name in SENSOR_TABLES:
                setattr(self, name, read_table(root / version, name))
            self.__make_reverse_index__(verbose=False)

    return SensorTables()
