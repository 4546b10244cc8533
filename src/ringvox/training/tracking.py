"""Weights & Biases: online when logged in, else offline, and never a prompt."""

import shlex
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import wandb
from lightning.pytorch.loggers import WandbLogger
from wandb.sdk.lib import wbauth

from ringvox import __version__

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


@contextmanager
def wandb_run(
    folder: Path, command: str, config: dict[str, Any], marks: Collection[str]
) -> Iterator[WandbLogger]:
    """The run's logger. The WANDB_* variables choose its project, entity, name and group."""
    settings = wandb.setup().settings
    options: dict[str, Any] = {
        "dir": folder,
        "project": settings.project or "ringvox",
        "name": settings.run_name or folder.name,
        "job_type": settings.run_job_type or command,
        "tags": [*(settings.run_tags or ()), *marks],
        "config": config
        | {"git_commit": git_commit(), "version": __version__}
        | {mark: mark in marks for mark in MARKS},
        "settings": wandb.Settings(quiet=True),
    }
    try:
        run = wandb.init(mode=choose_mode(), **options)
    except (wandb.errors.CommError, wandb.errors.AuthenticationError) as error:
        print(f"W&B cannot be reached, so this run is offline: {error}")
        run = wandb.init(mode="offline", **options)
    run.define_metric("*", step_metric="trainer/global_step")
    offline, files = run.offline, Path(run.dir).parent
    exit_code = 1
    try:
        yield WandbLogger(experiment=run, save_dir=folder)
        exit_code = 0
    finally:
        run.finish(exit_code)
        if offline:
            print(f"W&B ran offline. To upload the run: wandb sync {shlex.quote(str(files))}")
