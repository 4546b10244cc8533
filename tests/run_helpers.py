"""Helpers for tests that train: common options, a quiet Trainer, and readers of a run's files."""

import json
import resource
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from wandb.proto.wandb_internal_pb2 import Record

from ringvox.structures import Batch

CHECKOUT = Path(__file__).parents[1]
RELEASED = CHECKOUT / "tests/released"

# Most tests train in the directory `run`.
LAST = "run/checkpoints/last.ckpt"
BEST = "run/checkpoints/best.ckpt"

NO_VALIDATION = "--trainer.limit_val_batches=0"
VALIDATE_ONE_FRAME = "--trainer.limit_val_batches=1"
VALIDATE_ONLY_AT_THE_END = "--trainer.check_val_every_n_epoch=99"
PLAIN_UNET = "--model.network.variant=unet"  # the cheapest segmentation network, with one stage
TINY_CAMERA_BRANCH = "{backbone: test_resnet, weights: random, depth_width: 8}"


def callback_option(name, **options):
    """Return the command-line option that adds one of Lightning's callbacks."""
    config = {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": options}
    return f"--trainer.callbacks+={json.dumps(config)}"


def stop_early_in(stage):
    """Return the option that ends a RAPiD-Seg run at its first validation in `stage` or later."""
    position = ["autoencoder", "ring", "class"].index(stage)
    return callback_option(
        "EarlyStopping", monitor="train/stage", mode="max", stopping_threshold=position - 0.5
    )


def last_checkpoint(run):
    """Return the path of a run directory's `last.ckpt`."""
    return Path(run, "checkpoints/last.ckpt")


def saved(run="run", name="last"):
    """Load a run directory's `last` or `best` checkpoint as a plain dict."""
    return torch.load(Path(run, f"checkpoints/{name}.ckpt"), weights_only=True)


def assert_same_weights(run, other):
    """Assert that the last checkpoints of two run directories have bit-identical weights."""
    weights, expected = saved(run)["state_dict"], saved(other)["state_dict"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def metrics(run="run"):
    """Read a run directory's `metrics.json`."""
    return json.loads(Path(run, "metrics.json").read_text())


def copy_run(source):
    """Copy a finished run, without its W&B files, to the directory `run`."""
    shutil.copytree(source, "run", ignore=shutil.ignore_patterns("wandb"))


def file_contents(paths):
    """Return the bytes of each file among `paths`, to show later that none has changed."""
    return {path: Path(path).read_bytes() for path in paths if Path(path).is_file()}


@contextmanager
def room_for(size):
    """Act as a full disk: no file may grow beyond `size` bytes. It also works as a decorator."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def wandb_records(run):
    """Yield the records of all of a run directory's offline W&B logs.

    A log has LevelDB's format: blocks of 32 KiB, in which each part of a record has a header.
    """
    block_size, header_size = 32768, 7
    whole_record, last_part = 1, 4
    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb")):
        data = path.read_bytes()
        position = header_size  # the file has a header of its own
        record = b""
        while position + header_size <= len(data):
            left_in_block = -position % block_size
            if left_in_block < header_size:
                position += left_in_block
            _checksum, length, kind = struct.unpack_from("<IHB", data, position)
            position += header_size
            record += data[position : position + length]
            position += length
            if kind in (whole_record, last_part):
                yield Record.FromString(record)
                record = b""


def wandb_history(run):
    """Return the rows that a run directory's offline W&B logs hold, each as a dict."""
    rows = [_as_dict(record.history.item) for record in wandb_records(run)]
    return [row for row in rows if row]


def wandb_starts(run):
    """Return the config and the tags of each command in a run directory's offline W&B logs."""
    starts = [record.run for record in wandb_records(run) if record.HasField("run")]
    return [(_as_dict(start.config.update), list(start.tags)) for start in starts]


def wandb_ids(run):
    """Return the ids of the W&B runs that were logged offline in a run directory."""
    logs = Path(run).glob("wandb/offline-*/run-*.wandb")
    return {path.stem.removeprefix("run-") for path in logs}


def _as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def quiet_trainer(**options):
    """Build a stock Lightning Trainer for the CPU, with no logger and no progress bar."""
    defaults = {
        "accelerator": "cpu",
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**(defaults | options))


def fit_and_save(task, *data, **options):
    """Fit `task` with a stock Trainer, save it as `model.ckpt`, and return the Trainer."""
    trainer = quiet_trainer(**options)
    trainer.fit(task, *data)
    trainer.save_checkpoint("model.ckpt")
    return trainer


def loader_of(frames):
    """Return a plain DataLoader that gives one of `frames` in each batch."""
    return DataLoader(frames, collate_fn=Batch.collate)
