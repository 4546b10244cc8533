"""The data module for a user's own scans."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, cast

from ringvox.datasets.label_spaces import label_space_of
from ringvox.datasets.own.reader import FolderReader
from ringvox.errors import ConfigError, DataError
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Oddity
from ringvox.training.data import LidarData, Root


class FolderData(LidarData):
    """Your own labelled scans, in the root's `train/` and `val/`.

    Args:
        classes: Names, for the ids 1, 2, ... in the files; or each name with a list of its ids.
            The command line takes the checkpoint's, if none are given.
        ignored: The ids that are neither trained on nor scored, unless a class has them.
        label_field: The field that holds the ids, if it is not `label` or `classification`.
        conventions: Your sensor's. They become the checkpoint's own.
        sensor: The frame that scans are brought into. The command line takes the checkpoint's;
            without one it is SemanticKITTI's.
    """

    readers: ClassVar = {"seg": FolderReader}

    def __init__(
        self,
        root: Root = None,
        *,
        classes: list[str] | dict[str, list[int]] | None = None,
        ignored: tuple[int, ...] = (0,),
        label_field: str | None = None,
        conventions: Conventions = Conventions(),
        sensor: Sensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        if classes is None:
            self._require_root()
            raise ConfigError(
                'Name the classes, as in --data.classes "[ground, car]"; or keep those of a '
                "checkpoint, with --init_from."
            )
        self.label_space, self.sensor = label_space_of(classes, ignored), sensor or self.sensor
        self.reader_options = {
            "label_space": self.label_space,
            "conventions": conventions,
            "label_field": label_field,
            "sensor": self.sensor,
        }

    def check(
        self, command: str, ranks: int = 1, new_classes: bool = False, checked: Collection[str] = ()
    ) -> list[Oddity]:
        """Such a folder is small and new, so all of it is read, and what is inferred is printed."""
        oddities = super().check(command, ranks, checked=checked)
        conventions, space = self.reader(command).conventions, self.label_space
        height = self.sensor.height if conventions.height is None else conventions.height
        print(
            f"Scans are taken to be in {conventions.units}, with {conventions.up} up and "
            f"{conventions.forward or self.sensor.forward} ahead, from {height:g} m above the road."
        )
        ids = (f"{n} {list(each)}" for n, each in zip(space.names, space.raw_ids, strict=True))
        print(f"Ids in the files: {', '.join(ids)}.")
        inferred: dict[str, Path] = {}
        for each in {"fit": ["fit", "monitor"], "predict": []}.get(command, [command]):
            if each in checked:
                continue
            found, absent, odd = cast(FolderReader, self.reader(each)).survey()
            oddities += odd
            inferred = found | inferred
            if each == "fit" and absent:
                self._report_absent(absent, new_classes)
        for notes, first in inferred.items():
            print(f"{first}, and those like it: {notes}.")
        return oddities

    def _report_absent(self, absent: list[str], new_classes: bool) -> None:
        """A new class without a point means that the ids are not as listed."""
        space, split = self.label_space, self.splits["fit"]
        if new_classes or len(absent) == space.num_classes:
            raise DataError(
                f"No point of the split {split} has the class {absent[0]}, whose ids are "
                f"{list(space.raw_ids[space.names.index(absent[0], 1)])}. Give each class its own, "
                'like --data.classes "{ground: [0], car: [1]}", and check --data.label_field.'
            )
        print(f"No point of the split {split} has these, so they may fade: {', '.join(absent)}.")
