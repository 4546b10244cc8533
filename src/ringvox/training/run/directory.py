"""The folder of one run, and the rules that keep its files from being overwritten."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import Self

import yaml
from filelock import FileLock, Timeout

from ringvox.checkpoint.upgrade import FORMAT, upgrade_predictions
from ringvox.errors import ConfigError, DataError
from ringvox.io.documents import read_json, read_yaml
from ringvox.io.files import remove_temporaries, write_file, writing_to
from ringvox.metrics.report import Metrics, metrics_document, read_metrics
from ringvox.options import Config, differences
from ringvox.structures import TaskName

_PATIENCE = 7  # seconds; a killed run's loader processes hold its lock for up to 5


@dataclass(frozen=True)
class RunDirectory:
    """The folder that holds a run's config, checkpoints, scores and predictions."""

    path: Path

    @classmethod
    def fresh(cls, parent: Path, name: str) -> Self:
        """Choose a path under `parent` that no other run has. It is not yet created."""
        usual = parent / f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{os.getpid()}"
        # One process may start two runs within a second, and the second must not resume the first.
        paths = chain([usual], (Path(f"{usual}-{number}") for number in count(2)))
        return cls(next(path for path in paths if not path.exists()))

    @classmethod
    def of(cls, checkpoint: str | Path | None) -> Self | None:
        """Find the run whose `checkpoints` folder holds this file, if there is one."""
        folder = Path(checkpoint or "").parent
        return cls(folder.parent) if folder.name == "checkpoints" else None

    @classmethod
    def choose(cls, given: str | None, command: str, task: str, checkpoint: str | None) -> Self:
        """Choose a command's folder: the `given` one, else the checkpoint's run, else a new one.

        New scores replace only those of the same command. Otherwise they go under `evaluations/`.
        """
        run = cls(Path(given).expanduser()) if given else cls.of(checkpoint)
        if run is None:
            return cls.fresh(Path("runs"), task if command == "fit" else command)
        if command in ("validate", "test") and not run._accepts_scores(command):
            return cls.fresh(run.path / "evaluations", command)
        return run

    @classmethod
    def trained_for(cls, scored: Path) -> Self | None:
        """Find the training run behind a folder of scores: itself, or its checkpoint's run."""
        for metrics in cls(scored).metrics().values():
            is_training = cls(scored).last.parent.is_dir()
            return cls(scored) if is_training else cls.of(str(metrics.get("checkpoint")))
        return None

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.last.with_name("best.ckpt")

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    @property
    def odd_frames(self) -> Path:
        return self.path / "odd_frames.txt"

    def holds(self, checkpoint: str | None) -> bool:
        """Tell whether a checkpoint is one of this run's own."""
        return bool(checkpoint and Path(checkpoint).parent.resolve() == self.last.parent.resolve())

    def metrics(self) -> dict[TaskName, Metrics]:
        """Read metrics.json, by task. The result is empty if ringvox wrote no such file."""
        with suppress(DataError):
            return read_metrics(self.path)
        return {}

    def has_scores_of(self, step: int) -> bool:
        """Tell whether metrics.json has the scores of last.ckpt, which is at `step`."""
        metrics = next(iter(self.metrics().values()), {})
        if "step" in metrics or not (metrics and self.last.exists()):
            return metrics.get("step") == step
        return (self.path / "metrics.json").stat().st_mtime_ns >= self.last.stat().st_mtime_ns

    def write_metrics(self, metrics: dict[TaskName, Metrics]) -> None:
        text = json.dumps(metrics_document(metrics), indent=2)
        write_file(self.path / "metrics.json", text + "\n")

    def timing(self) -> Config:
        """Read timing.json, which has `latency_ms` and `device`. It is empty without that file."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            timing = read_json(self.path / "timing.json")
            return {"latency_ms": float(timing["latency_ms"]), "device": str(timing["device"])}
        return {}

    def write_timing(self, latency_ms: float, device: str) -> None:
        text = json.dumps({"latency_ms": latency_ms, "device": device}, indent=2)
        write_file(self.path / "timing.json", text + "\n")

    def code_folder(self, step: int) -> Path:
        """The folder for the copy of the code that trains from `step` on."""
        return self.path / "code" / f"step{step}"

    def code_digests(self) -> dict[str, str]:
        """Read the digest of each of the user's source files, as the run first used it."""
        digests: dict[str, str] = {}
        indices = self.path.glob("code/step*/code.json")
        for path in sorted(indices, key=lambda path: (len(str(path)), path)):
            with suppress(OSError, ValueError, LookupError, TypeError):
                digests = dict(read_json(path)["sha256"]) | digests
        return digests

    def saved_config(self) -> Config | None:
        """Read config.yaml, if a training wrote it."""
        with suppress(ConfigError, AttributeError):
            config = read_yaml(self.path / "config.yaml")
            if config.keys() & {"format", "weights_only"} and "ckpt_path" not in config:
                return config
        return None

    @contextmanager
    def claimed(self, command: str, checkpoint: str | None) -> Iterator[None]:
        """Create and lock the directory, unless the command would spoil what is in it."""
        # Predictions have files of their own, so they may be made while training goes on.
        lock = self.path / (".predict.lock" if command == "predict" else ".lock")
        with ExitStack() as stack:
            with writing_to(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(lock, timeout=_PATIENCE))
                except Timeout:
                    raise ConfigError(
                        f"Another process is writing to {self.path}. Stop it, or choose another "
                        "--run_dir."
                    ) from None
                if command == "fit":
                    self._claim_checkpoints(checkpoint)
            yield

    def write_config(self, command: str, config: Config) -> None:
        """Write config.yaml, or `COMMAND.yaml` if that file is edited or is another command's."""
        usual = ["config"] if command == "fit" or not self.last.parent.exists() else []
        for name in chain(usual, [command], (f"{command}-{number}" for number in count(2))):
            path = self.path / f"{name}.yaml"
            if not path.exists() or _is_unedited(command, path):
                text = yaml.safe_dump(config, sort_keys=False)
                return write_file(path, _with_checksum(command, text.encode()))

    def claim_predictions(self, source: Config, seen_in_training: dict[str, bool | None]) -> None:
        """Write predictions.json, or refuse if the folder has predictions from another `source`.

        `seen_in_training` tells `score` whether the model was trained on each predicted split.
        """
        path = self.path / "predictions.json"
        source = {"format": FORMAT} | source
        recorded = None
        with suppress(OSError, ValueError, LookupError, AttributeError):
            recorded = upgrade_predictions(read_json(path), path)
        if path.exists() and recorded is None:
            raise ConfigError(f"{path} is not ringvox's. Move it, or choose another --run_dir.")
        earlier = (recorded or {}).pop("seen_in_training", {})
        if not any(self.predictions.glob("[!.]*")):
            earlier = {}
        elif differences(recorded or {}, source):
            raise ConfigError(
                f"{self.predictions} came from another checkpoint or other options. "
                "Choose another --run_dir, or delete that folder."
            )
        record = source | {"seen_in_training": earlier | seen_in_training}
        write_file(path, json.dumps(record, indent=2) + "\n")

    def _accepts_scores(self, command: str) -> bool:
        """Tell whether `command` may write metrics.json here without replacing another's."""
        own = any(
            _is_unedited(command, path) for path in self.path.glob("*.yaml") if path.is_file()
        )
        return not self.last.parent.is_dir() and (own or not (self.path / "metrics.json").exists())

    def _claim_checkpoints(self, checkpoint: str | None) -> None:
        """Refuse to train here if the folder holds a run other than the one being resumed."""
        foreign = (self.path / "metrics.json").exists() and not self.metrics()
        if (foreign or any(self.last.parent.glob("[!.]*.ckpt"))) and not self.holds(checkpoint):
            raise ConfigError(f"{self.path} already holds a run. Choose another --run_dir.")
        self.last.parent.mkdir(exist_ok=True)
        remove_temporaries(self.last.parent)


def is_unedited_config(path: Path) -> bool:
    """Tell whether a YAML file is exactly as some command of ringvox saved it."""
    return any(_is_unedited(command, path) for command in ("fit", "validate", "test", "predict"))


def _is_unedited(command: str, path: Path) -> bool:
    text = path.read_bytes()
    return text == _with_checksum(command, text.partition(b"\n")[2])


def _with_checksum(command: str, text: bytes) -> bytes:
    """Prefix a config with a comment that holds its checksum, so that any edit shows."""
    return f"# Saved by ringvox {command} ({zlib.crc32(text):08x})\n".encode() + text
