"""The data module for occupancy on a user's own drives."""

from typing import Any, ClassVar

from ringvox.datasets.own.densified import DensifiedReader, read_index
from ringvox.datasets.reader import existing_folder
from ringvox.option_rules import Within
from ringvox.training.data import LidarData, Root
from ringvox.training.data_rules import OPTIONAL_SWEEPS, WITHOUT_NUSCENES


class DriveData(LidarData):
    """The folder that `ringvox densify` made of your drives, with its classes and grid.

    The command line takes the checkpoint's value for each of these options that is not given.

    Args:
        sweeps: How many earlier scans are added to the key frame; otherwise none.
        sweep_period: Seconds from one sweep to the next; otherwise the sensor's own.
        min_distance: Drop points this near their sensor in both x and y.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    readers: ClassVar = {"occ": DensifiedReader}
    option_rules = (*WITHOUT_NUSCENES, *OPTIONAL_SWEEPS, Within("sweep_period", above=0))

    def __init__(
        self,
        root: Root = None,
        *,
        sweeps: int | None = None,
        sweep_period: float | None = None,
        min_distance: float | None = None,
        random_sweeps: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        index = read_index(existing_folder(self._require_root()))
        self.label_space, self.sensor = index.label_space, index.sensor
        self._set_for_occupancy(min_distance=min_distance)
        self._set_sweeps(sweeps or 0, sweep_period=sweep_period, random_sweeps=bool(random_sweeps))
