"""Leaderboard zips. The servers allow few attempts, so everything is checked first."""

import json
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

from torch import Tensor
from tqdm import tqdm

from ringvox.datasets.nuscenes import SUBMISSION_META, NuScenesReader
from ringvox.datasets.reader import Reader, existing_predictions
from ringvox.errors import ConfigError, DataError


def write_submission(reader: Reader, predictions: Path, out: Path) -> None:
    """Zip a prediction for each of the reader's frames. On any fault, nothing is written."""
    found, official = len(reader.frame_ids), reader.official_frames
    if reader.split == "test" and found != official:
        raise DataError(
            f"The test split has {official:,} frames, but the root holds {found:,}, which the "
            "server would refuse. Complete the download and predict again."
        )
    if out.exists():
        raise ConfigError(f"{out} already exists. Delete it, or give another --out.")
    folder = existing_predictions(reader, predictions)
    names = [reader.prediction_path(frame_id).as_posix() for frame_id in reader.frame_ids]
    metadata = _nuscenes_metadata(names, folder) if isinstance(reader, NuScenesReader) else {}

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, out.name)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            # SemanticKITTI's validator looks for an entry for each directory.
            parents = {
                parent for name in [*names, *metadata] for parent in PurePosixPath(name).parents
            }
            for parent in sorted(parents - {PurePosixPath()}):
                archive.mkdir(str(parent))
            for name, text in metadata.items():
                archive.writestr(name, text)
            frames = tqdm(reader.frame_ids, "Checking", leave=False, disable=None)
            for frame_id, name in zip(frames, names, strict=True):
                _check_frame(reader, folder, frame_id)
                archive.write(folder / name, name)
        draft.rename(out)


def _check_frame(reader: Reader, folder: Path, frame_id: str) -> None:
    classes = reader.read_prediction(folder, frame_id)  # refuses a wrong length or an unknown id
    path = folder / reader.prediction_path(frame_id)
    if not isinstance(classes, Tensor):
        return  # any voxel may be free
    if not len(classes):
        raise DataError(f"{path} and its scan are empty. Unpack the scan and predict again.")
    if not classes.all():
        raise DataError(f"{path} leaves points unlabelled. Give every point a scored class.")


def _nuscenes_metadata(names: list[str], folder: Path) -> dict[str, str]:
    """Each split's submission.json: the folder's own, which the user may edit, or LiDAR only."""
    metadata = {}
    for split in sorted({PurePosixPath(name).parent.name for name in names}):
        name = f"{split}/submission.json"
        meta = _read_meta(folder / name) if (folder / name).exists() else SUBMISSION_META
        metadata[name] = json.dumps({"meta": meta})
    return metadata


def _read_meta(path: Path) -> dict[str, bool]:
    try:
        meta = json.loads(path.read_bytes())["meta"]
        if {key: type(value) for key, value in meta.items()} == dict.fromkeys(
            SUBMISSION_META, bool
        ):
            return meta
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise DataError(f"{path} is not valid. Write it like {json.dumps({'meta': SUBMISSION_META})}.")
