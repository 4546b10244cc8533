"""Records what defines a training, and refuses to resume it with anything else."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from lightning.pytorch.callbacks import WeightAveraging

from ringvox.checkpoint.file import SavedModel
from ringvox.datasets import Reader
from ringvox.errors import ConfigError
from ringvox.io.files import file_digest
from ringvox.options import Config, as_list, differences, flatten, free_options, plain, with_args
from ringvox.scans.plausibility import collecting_oddities
from ringvox.sensors import Inputs
from ringvox.structures import Occupancy
from ringvox.training.data import LidarData
from ringvox.training.run.held_out import ids_digest
from ringvox.training.run.sources import Sources
from ringvox.training.tasks import Task

# The Trainer's options that change what is learnt.
_TRAINER_OPTIONS = (
    "max_epochs", "max_steps", "limit_train_batches", "overfit_batches", "fast_dev_run",
    "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm",
)  # fmt: skip
# How much of a split is read to recognise it. Stored digests depend on these two.
_SAMPLED_BYTES, _SAMPLED_FRAMES = 2**28, 64


def run_record(config: Config, data: LidarData, sources: Sources) -> Config:
    """Describe a training for its checkpoints, so that resuming can tell whether it is the same."""
    readers = {"fit": data.reader("fit"), "validate": data.reader("monitor")}
    initial = [Path(name) for name in as_list(config["init_from"]) if name]
    digests = sorted(map(file_digest, initial)) if all(map(Path.is_file, initial)) else []
    return {
        "options": _run_options(config),
        "stated": sorted(sources.stated_options()),
        "recipe": next((each.name for each in sources.recipes[::-1] if each.built_in), None),
        "init_digest": " ".join(digests) or None,
        "frames": {key: ids_digest(reader) for key, reader in readers.items()},
        "contents": {key: _contents_digest(reader) for key, reader in readers.items()},
    }


def same_frames(before: Config, now: Config, split: str) -> bool:
    """Compare two records' digests of a split, as far as the earlier record has them."""
    kinds = [kind for kind in ("frames", "contents") if before.get(kind)]
    return all(before[kind][split] == now[kind][split] for kind in kinds)


def require_same_run(
    saved: SavedModel, saved_config: Config | None, record: Config, task: Task, data: LidarData
) -> None:
    """Refuse to resume with anything that would change what is learnt.

    `saved_config` is the run's config.yaml, which may have options that an old checkpoint lacks.
    """
    if not saved.run:
        raise ConfigError(
            f"{saved.path} was not trained by `ringvox fit`. Resume it with the Trainer that "
            "wrote it, or start a new run from it with --init_from."
        )
    before = flatten(_run_options(saved_config) if saved_config else {})
    before |= flatten(saved.run["options"])
    now = {name: value for name, value in flatten(record["options"]).items() if name in before}
    if record["init_digest"] and record["init_digest"] == saved.run.get("init_digest"):
        now["init_from"] = before["init_from"]  # it has only moved

    def fixed_options(model: Config, options: Config, inputs: Inputs) -> Config:
        """Keep the options that may not change, with the inputs as the reader resolved them."""
        free = free_options(type(data)) | {field.name for field in fields(Inputs)}
        return {
            "model": with_args(model, without=free_options(type(task))),
            "data": with_args(options, without=free, **plain(inputs)),
        }

    model = with_args(saved.config["model"], network=saved.spec.network)
    before |= fixed_options(model, saved.config["data"], saved.spec.inputs)
    inputs = data.reader("fit").provenance.inputs
    now |= fixed_options(task.recorded_config, data.recorded_config, inputs)
    changed = [
        f"{n} was {old} and is now {new}" for n, (old, new) in differences(before, now).items()
    ]
    if not same_frames(saved.run, record, "fit"):
        was = saved.config["data"]["init_args"]
        changed.append(
            f"the training frames of {data.splits['fit']} in {data.root} are not those that "
            f"{was['train_split']} in {was['root']} had"
        )
    if changed:
        shown = changed if len(changed) < 6 else [*changed[:4], f"{len(changed) - 4} more differ"]
        raise ConfigError(
            f"{saved.path} cannot resume with other options: {'; '.join(shown)}. "
            "Resume with the run's config.yaml and data, or choose another --run_dir."
        )


def _run_options(config: Config) -> Config:
    """Take the options outside the model and the data that change what is learnt."""
    callbacks = as_list(config["trainer"]["callbacks"])
    averaging = [each for each in callbacks if _is_weight_averaging(each["class_path"])]
    trainer = {name: config["trainer"][name] for name in _TRAINER_OPTIONS}
    return {
        "seed_everything": config["seed_everything"],
        "init_from": config.get("init_from"),
        "trainer": trainer | {"callbacks": averaging},
    }


def _is_weight_averaging(class_path: str) -> bool:
    module, _, name = class_path.rpartition(".")
    return issubclass(getattr(sys.modules.get(module), name, object), WeightAveraging)


def _contents_digest(reader: Reader) -> str:
    """Hash the files of as many frames as fit `_SAMPLED_BYTES`, from all over the split."""
    size = sum(path.stat().st_size for path in reader.check_files(reader.frame_ids[0], True) or ())
    frame_ids = reader.spread(_SAMPLED_BYTES // size + 1 if size else _SAMPLED_FRAMES).frame_ids
    digest = hashlib.sha256()
    with collecting_oddities():  # which the run reports when it comes to them
        for frame_id in frame_ids:
            for part in _contents(reader, frame_id):
                digest.update(part)
    return digest.hexdigest()


def _contents(reader: Reader, frame_id: str) -> Iterator[bytes]:
    """Yield the bytes of a frame's files, or of its tensors if the reader names no files."""
    if paths := reader.check_files(frame_id, True):
        yield from (path.read_bytes() for path in paths)
        return
    reader.checked(reader.frame(frame_id))  # so that what follows can rely on its types
    truth = reader.truth(frame_id)  # a user's reader need not name its files
    labels = [truth.voxels, truth.labels] if isinstance(truth, Occupancy) else [truth]
    yield from (values.numpy().tobytes() for values in (reader.scan(frame_id).xyz, *labels))
