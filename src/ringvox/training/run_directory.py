"""The files of one run."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from ringvox.errors import ConfigError
from ringvox.io.files import remove_drafts, replacing
from ringvox.training.options import differences

_INPUT_OPTIONS = ("root", "sweeps", "min_distance", "cameras", "image_size", "blank_images")
_PATIENCE = 7  # seconds; a killed run's loader processes hold its lock for up to 5


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def fresh(cls, parent: Path, name: str) -> Self:
        """A path that no other run has, not yet created."""
        return cls(parent / f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{os.getpid()}")

    @classmethod
    def choose(cls, given: str | None, command: str, task: str, checkpoint: str | None) -> Self:
        """By default a resumed fit and predictions join the checkpoint's run, while new scores go
        beside that run's own."""
        if given:
            return cls(Path(given).expanduser())
        if checkpoint is None or Path(checkpoint).parent.name != "checkpoints":
            return cls.fresh(Path("runs"), task if command == "fit" else command)
        run = Path(checkpoint).parents[1]
        return (
            cls(run) if command in ("fit", "predict") else cls.fresh(run / "evaluations", command)
        )

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.last.with_name("best.ckpt")

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    def holds(self, checkpoint: str | None) -> bool:
        return bool(checkpoint and Path(checkpoint).parent.resolve() == self.last.parent.resolve())

    def last_is_scored(self) -> bool:
        metrics = self.path / "metrics.json"
        files = metrics.exists() and self.last.exists()
        return files and metrics.stat().st_mtime_ns >= self.last.stat().st_mtime_ns

    @contextmanager
    def claimed(
        self, command: str, checkpoint: str | None, config: dict[str, Any]
    ) -> Iterator[None]:
        """Create and lock the directory, unless the command would spoil what is in it."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                # Predictions have files of their own, so they may be made while training goes on.
                lock = ".predict.lock" if command == "predict" else ".lock"
                stack.enter_context(FileLock(self.path / lock, timeout=_PATIENCE))
                if command == "fit":
                    self._claim_checkpoints(checkpoint)
                if command == "predict" and checkpoint is not None:
                    self._claim_predictions(Path(checkpoint), config)
                self._write_config(command, config)
            except Timeout:
                raise ConfigError(
                    f"Another process is writing to {self.path}. Stop it, or choose another "
                    "--run_dir."
                ) from None
            except OSError as error:
                raise ConfigError(
                    f"Cannot write to {self.path}: {error.strerror}. Choose another --run_dir."
                ) from None
            yield

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        self._write("metrics.json", json.dumps(metrics, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as file:
            file.write(text.encode())

    def _write_config(self, command: str, config: dict[str, Any]) -> None:
        """An evaluation in a training run's directory leaves that run's config.yaml alone."""
        name = command if command != "fit" and (self.path / "checkpoints").exists() else "config"
        self._write(f"{name}.yaml", yaml.safe_dump(config, sort_keys=False))

    def _claim_checkpoints(self, checkpoint: str | None) -> None:
        if any(self.last.parent.glob("[!.]*.ckpt")) and not self.holds(checkpoint):
            raise ConfigError(f"{self.path} already holds a run. Choose another --run_dir.")
        self.last.parent.mkdir(exist_ok=True)
        remove_drafts(self.last.parent)

    def _claim_predictions(self, checkpoint: Path, config: dict[str, Any]) -> None:
        with checkpoint.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        data = config["data"]["init_args"]
        inputs = {name: data.get(name) for name in _INPUT_OPTIONS}
        source = {"sha256": digest, "model": config["model"], "data": inputs}
        record = self.path / "predictions.json"
        if any(self.predictions.glob("[!.]*")) and (
            not record.exists() or differences(json.loads(record.read_bytes()), source)
        ):
            raise ConfigError(
                f"{self.predictions} came from another checkpoint or other options. "
                "Choose another --run_dir, or delete that folder."
            )
        self._write(record.name, json.dumps(source, indent=2) + "\n")
