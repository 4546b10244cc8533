from ringvox.datasets.nuscenes.occupancy import OCCUPANCY_READERS

__all__ = ["OCCUPANCY_READERS"]
