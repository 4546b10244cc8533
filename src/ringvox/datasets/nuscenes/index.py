from ringvox.datasets.nuscenes.drive import CAMERAS, load_index

__all__ = ["CAMERAS", "load_index"]
