"""Logs a run to Weights & Biases: online when logged in, else offline, and never with a prompt."""

import os
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np
import wandb
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from ringvox.training.lightning_internals import wandb_arguments
from ringvox.training.run.user_code import git_commit
from ringvox.viz import picture
from ringvox.viz.scene import Scene

_VIEW_POINTS = 50_000  # W&B stores them as JSON
_START_PATIENCE, _FINISH_PATIENCE = 8.0, 30.0  # seconds for which a run waits for the server

MARKS = ("synthetic", "densified", "subset", "model_labelled", "same_place", "seen_in_training")
"""The reasons why a run's scores may not be a benchmark's. Each is a tag and a config flag."""


def choose_mode() -> Literal["online", "offline", "disabled"]:
    """Choose W&B's mode from the environment and the stored credentials."""
    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return "disabled" if settings.mode == "disabled" else "offline"
    try:
        return "online" if wandb.login(prompt=False, verify=False) else "offline"
    except wandb.errors.AuthenticationError as error:
        print(f"W&B cannot use the stored key, so this run is offline: {error}")
        return "offline"


class Tracker:
    """A W&B run that cannot stop the work: after its first failure, it logs nothing more."""

    def __init__(self, run: wandb.Run, logger: WandbLogger) -> None:
        self.run, self.logger = run, logger
        self.failed = False
        log = run.log

        @self.ignoring_failures()
        def log_unless_failed(*args: Any, **kwargs: Any) -> None:
            if not self.failed:
                log(*args, **kwargs)

        run.log = log_unless_failed  # type: ignore[method-assign]

    @contextmanager
    def ignoring_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                print(f"W&B failed, so the rest of this run is not logged: {error!r}")
            self.failed = True

    def mark_preempted(self) -> None:
        """Make W&B show a run that a scheduler stopped as pre-empted, and not as failed."""
        with self.ignoring_failures():
            self.run.mark_preempting()

    def finish(self, exit_code: int) -> bool:
        """End the W&B run, and tell whether the server has all of it."""
        online = not self.run.offline
        uploaded = False
        with self.ignoring_failures(), suppress(TimeoutError):
            self.run.finish(exit_code)
            uploaded = online
        return uploaded

    def log_charts(self, prefix: str, charts: Mapping[str, Path], step: int | None = None) -> None:
        with self.ignoring_failures():
            for name, path in charts.items():
                self.logger.log_image(f"{prefix}/{name}", [str(path)], step)

    def log_scene(self, prefix: str, scene: Scene, step: int) -> None:
        """Log a scene as a picture, and its first panel as points that can be rotated."""
        picture.write(scene, png := BytesIO())
        panel = scene.panels[0]
        points = np.column_stack([panel.xyz.astype(float).round(2), scene.colours(panel)])
        with self.ignoring_failures():
            images, captions = [Image.open(png)], [scene.title]
            self.logger.log_image(f"{prefix}/prediction", images, step, caption=captions)
            if len(points):
                view: Any = wandb.Object3D(points[:: 1 + len(points) // _VIEW_POINTS])
                self.logger.log_metrics({f"{prefix}/view_3d": view}, step)


@contextmanager
def wandb_run(
    folder: Path,
    command: str,
    config: dict[str, Any],
    marks: Collection[str],
    resumed_id: str | None = None,
    logger: WandbLogger | None = None,
) -> Iterator[Tracker | None]:
    """Keep a W&B run open, or yield None if it cannot start even offline.

    A user's own `logger` is kept, and its arguments override ringvox's.
    """
    config = config | {"git_commit": git_commit(Path(__file__)), "version": version("ringvox")}
    config |= {mark: mark in marks for mark in MARKS}
    try:
        given = wandb_arguments(logger) if logger else {}
        run = _start(folder, command, config, marks, {"id": resumed_id} | given)
    except Exception as error:
        print(f"W&B cannot start, so this run is not logged: {error!r}")
        run = None
    if run is None:
        yield None
        return
    tracker = Tracker(run, logger or WandbLogger(experiment=run, save_dir=folder))
    this_part = Path(run.dir).parent
    run_id = run.id
    exit_code = 1
    try:
        with warnings.catch_warnings(action="ignore"):
            _ = tracker.logger.experiment  # a user's logger joins the run in progress
        yield tracker
        exit_code = 0
    finally:
        disabled, offline = run.disabled, run.offline
        uploaded = tracker.finish(exit_code)
        if not disabled:
            _advise_sync(this_part, run_id, offline, uploaded)


def _advise_sync(this_part: Path, run_id: str, offline: bool, uploaded: bool) -> None:
    """Print the command that uploads each part of the run that the server lacks."""
    # A part that starts in the same second as the one before has a number after its id.
    parts = set(this_part.parent.glob(f"offline-run-*-{run_id}*"))
    parts = {part for part in parts if not any(part.glob("*.synced"))}
    cause = "Earlier parts of this run were offline"
    if not uploaded:
        parts.add(this_part)
        cause = "W&B ran offline" if offline else "W&B did not get all of this run"
    if parts:
        flags = [] if offline or uploaded else ["--no-skip-online"]
        command = shlex.join(["wandb", "sync", *flags, *map(str, sorted(parts))])
        print(f"{cause}. To upload the run: {command}")


def _start(
    folder: Path, command: str, config: dict[str, Any], marks: Collection[str], given: dict
) -> wandb.Run:
    """Start a W&B run, named by the `given` arguments or else by the WANDB_* variables."""
    settings = wandb.setup().settings
    options: dict[str, Any] = {
        "dir": folder,
        "project": settings.project or "ringvox",
        "name": settings.run_name or folder.name,
        "job_type": settings.run_job_type or command,
        "resume": "allow",  # offline too: `wandb sync` then appends, whichever part arrives first
        "settings": wandb.Settings(
            quiet=True,
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _START_PATIENCE)),
            finish_timeout=settings.finish_timeout or _FINISH_PATIENCE,
            finish_timeout_raises=True,
        ),
    } | given
    options |= {
        "dir": Path(options["dir"]).absolute(),  # its service may have started in another folder
        "tags": [*(given.get("tags") or settings.run_tags or ()), *marks],
        "config": config | given.get("config", {}),
    }
    mode = options.pop("mode", "online")
    try:
        run = wandb.init(mode=choose_mode() if mode == "online" else mode, **options)
    except wandb.Error as error:
        print(f"W&B cannot be reached, so this run is offline: {error}")
        wandb.teardown()  # its service still holds the run's id
        run = wandb.init(mode="offline", **options)
    run.define_metric("*", step_metric="trainer/global_step")
    return run
