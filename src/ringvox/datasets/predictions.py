"""A folder of saved predictions: its score, and its zip for a leaderboard."""

import sys
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from torch import Tensor
from tqdm import tqdm

from ringvox.datasets.reader import PREDICT_AGAIN, Reader
from ringvox.errors import ConfigError, DataError
from ringvox.io.documents import read_json
from ringvox.io.files import replacing
from ringvox.metrics import BenchmarkConfusion, Report
from ringvox.scans.plausibility import screen
from ringvox.structures import TaskName


def predictions_in(folder: Path, task: TaskName) -> Path:
    """`folder`; or if it is a run directory, its predictions; and of a joint run's, the task's."""
    folder = folder.expanduser()
    for name in ("predictions", task):
        folder = folder / name if (folder / name).is_dir() else folder
    return folder


def _covering(reader: Reader, folder: Path) -> Path:
    folder = predictions_in(folder, reader.label_space.task)
    paths = (folder / reader.prediction_path(frame_id) for frame_id in reader.frame_ids)
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(
            f"{len(missing):,} of the {len(reader.frame_ids):,} frames of the split "
            f"{reader.split} have no prediction, starting with {missing[0]}. {PREDICT_AGAIN} "
            "Another tool's files must be named and placed like that one."
        )
    return folder


def score(reader: Reader, predictions: Path) -> Report:
    folder, confusion = _covering(reader, predictions), BenchmarkConfusion(reader.label_space)

    def add(frame_id: str) -> None:
        confusion.update(reader.read_prediction(folder, frame_id), reader.truth(frame_id))

    for oddity in screen(tqdm(reader.frame_ids, "Scoring", leave=False, disable=None), add):
        print(f"Scored all the same: {oddity.description}", file=sys.stderr)
    return reader.report(confusion.scores(), seen_in_training=_seen_in_training(reader, folder))


def split_key(reader: Reader) -> str:
    """The split's name in a run's predictions.json."""
    return str(path.resolve()) if (path := Path(reader.split)).is_file() else reader.split


def _seen_in_training(reader: Reader, folder: Path) -> bool | None:
    """What `ringvox predict` recorded beside the folder, or beside a joint run's two."""
    for predictions in (folder := folder.resolve(), folder.parent):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if predictions.name == "predictions":
                record = read_json(predictions.with_suffix(".json"))
                return record["seen_in_training"][split_key(reader)]
    return None


def write_submission(reader: Reader, predictions: Path, out: Path) -> None:
    """Zip a prediction for each of the reader's frames. The servers allow few attempts, so on any
    fault nothing is written."""
    found, official = len(reader.frame_ids), reader.official_frames
    if reader.split == "test" and found != official:
        raise DataError(
            f"The test split has {official:,} frames, but the root holds {found:,}, which the "
            "server would refuse. Complete the download and predict again."
        )
    if out.exists():
        raise ConfigError(f"{out} already exists. Delete it, or give another --out.")
    folder = _covering(reader, predictions)
    top = reader.submission_folder
    names = [(top / reader.prediction_path(each)).as_posix() for each in reader.frame_ids]
    metadata = reader.submission_files(folder)
    with (
        replacing(out) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        # SemanticKITTI's validator looks for an entry for each directory.
        parents = {parent for name in [*names, *metadata] for parent in PurePosixPath(name).parents}
        for parent in sorted(parents - {PurePosixPath()}):
            archive.mkdir(str(parent))
        for name, text in metadata.items():
            archive.writestr(name, text)
        frames = tqdm(reader.frame_ids, "Checking", leave=False, disable=None)
        for frame_id, name in zip(frames, names, strict=True):
            _check_frame(reader, folder, frame_id)
            archive.writestr(name, reader.submitted(folder, frame_id))


def _check_frame(reader: Reader, folder: Path, frame_id: str) -> None:
    classes = reader.read_prediction(folder, frame_id)  # refuses a wrong length or an unknown id
    path = folder / reader.prediction_path(frame_id)
    if not isinstance(classes, Tensor):
        return  # any voxel may be free
    if not len(classes):
        raise DataError(f"{path} and its scan are empty. Unpack the scan and predict again.")
    if not classes.all():
        raise DataError(f"{path} leaves points unlabelled. Give every point a scored class.")
