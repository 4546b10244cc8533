"""The files of one run."""

import hashlib
import json
import os
import shlex
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import yaml

from ringvox.errors import ConfigError
from ringvox.training.options import differences

_INPUT_OPTIONS = ("root", "sweeps", "min_distance", "cameras", "image_size", "blank_images")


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
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    def claim(self, command: str, checkpoint: str | None, config: dict[str, Any]) -> None:
        """Create the directory, unless the command would spoil what is in it."""
        resumes = checkpoint and Path(checkpoint).parent.resolve() == self.checkpoints.resolve()
        if command == "fit" and self._has_checkpoints() and not resumes:
            raise ConfigError(
                f"{self.path} already holds a run. Choose another --run_dir, or resume it with "
                f"--ckpt_path {shlex.quote(str(self.checkpoints / 'last.ckpt'))}."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if command == "predict" and checkpoint is not None:
                self._claim_predictions(Path(checkpoint), config)
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --run_dir."
            ) from None

    def write_config(self, command: str, config: dict[str, Any]) -> None:
        """An evaluation in a training run's directory leaves that run's config.yaml alone."""
        name = command if command != "fit" and self._has_checkpoints() else "config"
        (self.path / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        (self.path / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")

    def _has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("*.ckpt"))

    def _claim_predictions(self, checkpoint: Path, config: dict[str, Any]) -> None:
        with checkpoint.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        data = config["data"]["init_args"]
        inputs = {name: data.get(name) for name in _INPUT_OPTIONS}
        source = {"sha256": digest, "model": config["model"], "data": inputs}
        record = self.path / "predictions.json"
        if (
            self.predictions.exists()
            and record.exists()
            and differences(json.loads(record.read_text()), source)
        ):
            raise ConfigError(
                f"{self.predictions} came from another checkpoint or other options. "
                "Choose another --run_dir, or delete that folder."
            )
        record.write_text(json.dumps(source, indent=2) + "\n")
