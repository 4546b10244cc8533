"""`ringvox show`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ringvox.datasets import READERS
from ringvox.datasets.folder import classes_by_ids
from ringvox.datasets.label_spaces import OPENOCCUPANCY
from ringvox.errors import ConfigError, DataError
from ringvox.inference.sidecars import classes_beside
from ringvox.io.clouds import SUFFIXES, read_clouds
from ringvox.io.files import replacing
from ringvox.io.voxel_rows import read_occupancy
from ringvox.sample import resolve_root
from ringvox.viz import page, picture
from ringvox.viz.scene import Scene, bare_scene, labelled_scene

_USAGE = """
  ringvox show FILE --out PICTURE [--truth FIELD]
  ringvox show BENCHMARK ROOT [PREDICTIONS] --out PICTURE [--split S] [--frame ID]"""
_GRID_NAMES = tuple(f"{suffix}.npy" for suffix in SUFFIXES)  # as `label` names them
_WRITERS = {".png": picture.write, ".html": page.write}


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", _USAGE, "Draw a scan, its labels, or a grid.")
    parser.add_argument("what", nargs="+", help=f"BENCHMARK is one of {', '.join(READERS)}")
    parser.add_argument("--out", type=Path, nargs="+", required=True, help=".png or .html files")
    parser.add_argument(
        "--truth", help="the field with true ids, as the model's training files had them"
    )
    parser.add_argument("--split", default="val", help="an official name, or a file of frame ids")
    parser.add_argument("--frame", help="its id; by default the split's first")
    parser.add_argument(
        "--occupancy_root", help="the occupancy labels, if not in their usual place"
    )
    options = parser.parse_args(args)
    if strange := [out for out in options.out if out.suffix.lower() not in _WRITERS]:
        raise ConfigError(f"--out is {strange[0]}. Give a name that ends in .png or .html.")
    if len(options.what) == 1:
        scene = _file_scene(Path(options.what[0]).expanduser(), options.truth)
    elif options.what[0] in READERS and len(options.what) <= 3:
        scene = _frame_scene(options, *options.what)
    else:
        parser.error("give one file, or a benchmark, its root and perhaps predictions")
    for out in options.out:
        try:
            with replacing(out.expanduser()) as file:
                _WRITERS[out.suffix.lower()](scene, file)
        except OSError as error:
            raise ConfigError(
                f"Cannot write {out}: {error.strerror}. Give another --out."
            ) from None
        print(f"Wrote {out}")


def _frame_scene(options: Namespace, benchmark: str, root: str, predictions: str = "") -> Scene:
    voxels = READERS[benchmark].label_space.grid is not None
    extra = {"occupancy_root": options.occupancy_root} if voxels else {}
    reader = READERS[benchmark](resolve_root(root, benchmark), options.split, **extra)
    frame_id = options.frame or reader.frame_ids[0]
    if frame_id not in reader.frame_ids:
        raise DataError(f"The split {reader.split} has no frame {frame_id}. Give its --split.")
    scan, prediction = reader.scan(frame_id), None
    truth = None if reader.split == "test" else reader.truth(frame_id)
    if predictions:
        folder = Path(predictions).expanduser()
        folder = folder / "predictions" if (folder / "predictions").is_dir() else folder
        prediction = reader.read_prediction(folder, frame_id)
    title = f"{benchmark} {frame_id}{' (synthetic)' * reader.synthetic}"
    return labelled_scene(title, scan.xyz, prediction, truth, reader.label_space)


def _file_scene(path: Path, truth_field: str | None) -> Scene:
    label_space = classes_beside(path) if path.name.endswith(_GRID_NAMES) else None
    if path.suffix == ".npy" and path.parent.name == "occupancy":
        label_space = label_space or OPENOCCUPANCY
    if label_space and label_space.grid:
        voxels = read_occupancy(path, "Give a grid that ringvox wrote.", label_space)
        return labelled_scene(path.name, torch.zeros(0, 3), voxels, None, label_space)
    cloud = next(read_clouds(path))
    columns = {name.lower(): column for name, column in cloud.columns.items()}
    if missing := [name for name in [*"xyz", truth_field] if name and name.lower() not in columns]:
        raise DataError(f"{path} has no field {missing[0]}. It has: {', '.join(cloud.columns)}.")
    stored = np.stack([columns[axis] for axis in "xyz"], 1).astype(np.float64)
    returned = np.isfinite(stored).all(1) & stored.any(1)
    middle = np.median(stored[returned], 0) if returned.any() else np.zeros(3)
    # Far from the origin, float32 would show as steps.
    xyz = torch.from_numpy(stored[returned] - middle * (np.abs(middle).max() > 100)).float()
    ours = [name for name in columns if name.replace("ringvox_", "") == "label"]
    label_space = classes_beside(path) if ours else None
    if label_space is None:
        if truth_field:
            raise DataError(f"{path} has no labels with a classes.csv. Run `ringvox label` first.")
        return bare_scene(path.name, xyz)

    def classes(name: str, raw_ids: Sequence[Sequence[int]]) -> torch.Tensor:
        found = classes_by_ids(columns[name.lower()][returned], raw_ids)
        if (found < 0).any():
            raise DataError(f"{path} has ids in {name} that its classes.csv lacks. Add them there.")
        return found

    prediction = classes(ours[-1], [[label] for label in range(len(label_space.names))])
    truth = classes(truth_field, label_space.raw_ids) if truth_field else None
    return labelled_scene(path.name, xyz, prediction, truth, label_space)
