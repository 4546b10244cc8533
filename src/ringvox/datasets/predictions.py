"""Scoring a folder of saved predictions, and zipping it for a leaderboard."""

import sys
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from torch import Tensor
from tqdm import tqdm

from ringvox import metrics  # its torchmetrics classes, which are slow to import, load on first use
from ringvox.datasets.reader import PREDICT_AGAIN, Reader
from ringvox.errors import ConfigError, DataError
from ringvox.io.documents import read_json
from ringvox.io.files import replacing
from ringvox.scans.plausibility import screen
from ringvox.task_names import TaskName


def score(reader: Reader, predictions: Path) -> metrics.Report:
    """Score the saved predictions of every frame of a split."""
    folder = _complete_folder(reader, predictions)
    confusion = metrics.BenchmarkConfusion(reader.label_space)

    def add(frame_id: str) -> None:
        xyz = None if reader.label_space.grid else reader.xyz(frame_id)
        confusion.update(reader.read_prediction(folder, frame_id), reader.truth(frame_id), xyz)

    for oddity in screen(tqdm(reader.frame_ids, "Scoring", leave=False, disable=None), add):
        print(f"Scored all the same: {oddity.description}", file=sys.stderr)
    return reader.report(confusion.scores(), seen_in_training=_seen_in_training(reader, folder))


def write_submission(reader: Reader, predictions: Path, out: Path) -> None:
    """Check the saved prediction of every frame of a split, and zip them as the file `out`.

    The leaderboards allow few attempts, so nothing is written if there is any fault.
    """
    if reader.split == "test" and len(reader) != reader.official_frames:
        raise DataError(
            f"The test split has {reader.official_frames:,} frames, but the root holds "
            f"{len(reader):,}, which the server would refuse. Complete the download and predict "
            "again."
        )
    if out.exists():
        raise ConfigError(f"{out} already exists. Delete it, or give another --out.")
    folder = _complete_folder(reader, predictions)
    top = reader.submission_folder
    names = [(top / reader.prediction_path(each)).as_posix() for each in reader.frame_ids]
    metadata = reader.submission_files(folder)
    with replacing(out) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        # SemanticKITTI's validator looks for an entry for each directory.
        parents = {parent for name in [*names, *metadata] for parent in PurePosixPath(name).parents}
        for parent in sorted(parents - {PurePosixPath()}):
            archive.mkdir(str(parent))
        for name, text in metadata.items():
            archive.writestr(name, text)
        frames = tqdm(reader.frame_ids, "Checking", leave=False, disable=None)
        for frame_id, name in zip(frames, names, strict=True):
            _require_submittable(reader, folder, frame_id)
            archive.writestr(name, reader.submission_bytes(folder, frame_id))


def predictions_in(folder: Path, task: TaskName) -> Path:
    """Find a task's predictions, given their own folder, a run's, or a joint run's of both."""
    folder = folder.expanduser()
    for name in ("predictions", task):
        if (folder / name).is_dir():
            folder /= name
    return folder


def split_key(reader: Reader) -> str:
    """Return the name under which a run's predictions.json records the reader's split."""
    path = Path(reader.split)
    return str(path.resolve()) if path.is_file() else reader.split


def _complete_folder(reader: Reader, folder: Path) -> Path:
    """Find the predictions in `folder`, and raise unless there is a file for every frame."""
    folder = predictions_in(folder, reader.label_space.task)
    paths = (folder / reader.prediction_path(frame_id) for frame_id in reader.frame_ids)
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(
            f"{len(missing):,} of the {len(reader):,} frames of the split "
            f"{reader.split} have no prediction, starting with {missing[0]}. {PREDICT_AGAIN} "
            "Another tool's files must be named and placed like that one."
        )
    return folder


def _seen_in_training(reader: Reader, folder: Path) -> bool | None:
    """Say whether the model was trained on the split, if `ringvox predict` recorded that."""
    folder = folder.resolve()
    for predictions in (folder, folder.parent):  # a joint run has a subfolder for each task
        with suppress(OSError, ValueError, LookupError, TypeError):
            if predictions.name == "predictions":
                record = read_json(predictions.with_suffix(".json"))
                return record["seen_in_training"][split_key(reader)]
    return None


def _require_submittable(reader: Reader, folder: Path, frame_id: str) -> None:
    classes = reader.read_prediction(folder, frame_id)  # refuses a wrong length or an unknown id
    path = folder / reader.prediction_path(frame_id)
    if not isinstance(classes, Tensor):
        return  # any voxel may be free
    if not len(classes):
        raise DataError(f"{path} and its scan are empty. Unpack the scan and predict again.")
    if not classes.all():
        raise DataError(f"{path} leaves points unlabelled. Give every point a scored class.")
