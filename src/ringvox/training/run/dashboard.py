"""`ringvox dashboard`: a W&B workspace for each task. It needs the extra `dashboard`."""

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from ringvox.errors import RingvoxError

TASK_TITLES = {"seg": "Segmentation", "occ": "Occupancy", "joint": "Joint"}
LOSS_TERMS = {
    "seg": ["cross_entropy", "lovasz", "reconstruction", "contrast"],
    "occ": ["cross_entropy", "lovasz", "geometric_affinity", "semantic_affinity", "depth"],
}
X_AXIS = "trainer/global_step"


def plot_key(key: str) -> panels.LinePlot:
    """Plot one logged key against the training step."""
    return panels.LinePlot(title=key, x=X_AXIS, y=[key])


def plot_keys_under(prefix: str) -> panels.LinePlot:
    """Plot every key under `prefix/` in one panel, whichever classes a benchmark has."""
    return panels.LinePlot(title=prefix, x=X_AXIS, metric_regex=f"^{prefix}/")


def build_workspace(task: str, entity: str, project: str) -> workspaces.Workspace:
    """Lay out the panels for the runs of one task: `seg`, `occ` or `joint`."""
    is_joint = task == "joint"
    scores = [plot_key("val/miou")] if is_joint else []
    losses = [plot_key("train/loss")]
    classes = []
    pictures = []
    for part in ["seg", "occ"] if is_joint else [task]:
        # A joint run logs each task's keys under that task's name.
        val = f"val/{part}" if is_joint else "val"
        loss = f"train/loss_{part}" if is_joint else "train/loss"
        scores.append(plot_key(f"{val}/miou"))
        losses += [plot_key(f"{loss}_{term}") for term in LOSS_TERMS[part]]
        classes.append(plot_keys_under(f"{val}/class_iou"))
        pictures += [
            f"{val}/{name}" for name in ("prediction", "view_3d", "class_radar", "range_bands")
        ]
        if part == "occ":
            scores.append(plot_key(f"{val}/iou"))
            scores.append(plot_keys_under(f"{val}/range_iou"))
        scores.append(plot_keys_under(f"{val}/range_miou"))
    sections: dict[str, list] = {
        "Scores": scores,
        "Loss terms": losses,
        "IoU by class": classes,
        "Throughput and schedule": [
            plot_key(f"train/{name}") for name in ("frames_per_second", "lr", "stage")
        ],
        "Pictures": [panels.MediaBrowser(title=key, media_keys=[key]) for key in pictures],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"ringvox: {TASK_TITLES[task]}",
        sections=[
            workspaces.Section(name=name, panels=contents, is_open=True)
            for name, contents in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis=X_AXIS),
        runset_settings=workspaces.RunsetSettings(filters=[workspaces.Config("task") == task]),
    )


def save_workspace(workspace: workspaces.Workspace, task: str) -> str:
    """Create the task's workspace on the server, or update the existing one. Return its URL."""
    # The library would choose a new name each time, and so add a copy.
    workspace._internal_name = f"nw-ringvox{task}-v"
    try:
        existing = workspaces.Workspace.from_url(workspace.url)
    except ValueError:  # there is none yet
        return workspace.save().url
    existing.sections = workspace.sections
    existing.settings = workspace.settings
    existing.runset_settings = workspace.runset_settings
    return existing.save().url


def save_dashboard(entity: str, project: str = "ringvox") -> list[str]:
    """Create or update each task's workspace in a W&B project, and return their URLs."""
    try:
        return [save_workspace(build_workspace(t, entity, project), t) for t in TASK_TITLES]
    except wandb.Error as error:
        raise RingvoxError(str(error)) from None
