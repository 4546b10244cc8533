"""Weights & Biases: online when logged in, else offline, and never a prompt."""

import shlex
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np
import wandb
from lightning.pytorch.loggers import WandbLogger
from PIL import Image
from wandb.sdk.lib import wbauth

from ringvox import __version__
from ringvox.viz import picture
from ringvox.viz.scene import Scene

_VIEW_POINTS = 50_000  # W&B stores them as JSON

MARKS = ("synthetic", "densified")
"""What sets a run's scores apart from a benchmark's. Each is a tag, and a flag in the config."""


def choose_mode() -> Literal["online", "offline", "disabled"]:
    """Decide from the environment and stored credentials, without contacting a host."""
    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return "disabled" if settings.mode == "disabled" else "offline"
    try:
        auth = wbauth.authenticate_session(
            host=settings.base_url, source="ringvox", prompt=False, update_session=False
        )
    except wandb.errors.AuthenticationError as error:
        print(f"W&B cannot use the stored key, so this run is offline: {error}")
        return "offline"
    return "online" if auth else "offline"


def git_commit() -> str | None:
    """The commit of the checkout that this code lies in, with `-dirty` if it has been edited."""
    checkout = Path(__file__).parents[3]
    if not (checkout / ".git").exists():
        return None  # installed from a wheel, perhaps inside some other repository
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return result.stdout.strip() or None


class Tracker(WandbLogger):
    """After W&B's first failure it logs no more, and the run goes on."""

    failed = False

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                print(f"W&B failed, so the rest of this run is not logged: {error!r}")
            self.failed = True

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        if not self.failed:
            with self.forgiving():
                super().log_metrics(*args, **kwargs)

    def log_image(self, *args: Any, **kwargs: Any) -> None:
        if not self.failed:
            with self.forgiving():
                super().log_image(*args, **kwargs)

    def log_scene(self, prefix: str, scene: Scene, step: int) -> None:
        """As a picture, and its first panel as points that can be turned."""
        picture.write(scene, png := BytesIO())
        self.log_image(f"{prefix}/prediction", [Image.open(png)], step, caption=[scene.title])
        points = np.column_stack(
            [scene.panels[0].xyz.astype(float).round(2), scene.colours(scene.panels[0])]
        )
        if len(points) and not self.failed:
            with self.forgiving():
                view = wandb.Object3D(points[:: 1 + len(points) // _VIEW_POINTS])
                self.log_metrics({f"{prefix}/view_3d": view}, step)


@contextmanager
def wandb_run(
    folder: Path,
    command: str,
    config: dict[str, Any],
    marks: Collection[str],
    resumed_id: str | None = None,
) -> Iterator[Tracker | None]:
    """The run's logger, or None if W&B cannot start even offline."""
    config = config | {"git_commit": git_commit(), "version": __version__}
    config |= {mark: mark in marks for mark in MARKS}
    try:
        run = _start(folder, command, config, marks, resumed_id)
    except Exception as error:
        print(f"W&B cannot start, so this run is not logged: {error!r}")
        run = None
    if run is None:
        yield None
        return
    tracker, offline, exit_code = Tracker(experiment=run, save_dir=folder), run.offline, 1
    parts = sorted(Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}"))
    try:
        yield tracker
        exit_code = 0
    finally:
        with tracker.forgiving():
            run.finish(exit_code)
        if offline:
            print(f"W&B ran offline. To upload the run: wandb sync {shlex.join(map(str, parts))}")


def _start(
    folder: Path, command: str, config: dict[str, Any], marks: Collection[str], run_id: str | None
) -> wandb.Run:
    """The WANDB_* variables choose the project, entity, name and group."""
    settings = wandb.setup().settings
    options: dict[str, Any] = {
        "dir": folder.absolute(),  # its service may have started in another folder
        "id": run_id,
        "project": settings.project or "ringvox",
        "name": settings.run_name or folder.name,
        "job_type": settings.run_job_type or command,
        "tags": [*(settings.run_tags or ()), *marks],
        "config": config,
        "settings": wandb.Settings(quiet=True),
    }
    mode = choose_mode()
    try:
        run = wandb.init(
            mode=mode, resume="allow" if run_id and mode == "online" else None, **options
        )
    except wandb.Error as error:
        print(f"W&B cannot be reached, so this run is offline: {error}")
        run = wandb.init(mode="offline", **options)
    run.define_metric("*", step_metric="trainer/global_step")
    return run
