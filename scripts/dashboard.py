"""Lay out a W&B workspace for each task, or update those that it made before.

    python scripts/dashboard.py ENTITY [--project ringvox]

It needs `wandb login`, and the `dashboard` extra, which `make install` includes.
"""

import sys
from argparse import ArgumentParser

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

TASKS = {"seg": "Segmentation", "occ": "Occupancy", "joint": "Joint"}
_LOSS_TERMS = {
    "seg": ["cross_entropy", "lovasz", "reconstruction", "contrast"],
    "occ": ["cross_entropy", "lovasz", "geometric_affinity", "semantic_affinity", "depth"],
}


def workspace(task: str, entity: str, project: str) -> workspaces.Workspace:
    def line(key: str) -> panels.LinePlot:
        return panels.LinePlot(title=key, x="trainer/global_step", y=[key])

    def lines(prefix: str) -> panels.LinePlot:
        """Each benchmark has its own classes, so they are matched and not listed."""
        return panels.LinePlot(title=prefix, x="trainer/global_step", metric_regex=f"^{prefix}/")

    joint = task == "joint"
    scores, terms, classes, pictures = [line("val/miou")] * joint, [line("train/loss")], [], []
    for each in _LOSS_TERMS if joint else [task]:
        val, loss = (f"val/{each}", f"train/loss_{each}") if joint else ("val", "train/loss")
        scores.append(line(f"{val}/miou"))
        terms += [line(f"{loss}_{term}") for term in _LOSS_TERMS[each]]
        classes.append(lines(f"{val}/class_iou"))
        pictures += [f"{val}/{name}" for name in ("prediction", "view_3d", "class_radar")]
        if each == "occ":
            scores += [line(f"{val}/iou"), lines(f"{val}/range_iou"), lines(f"{val}/range_miou")]
            pictures.append(f"{val}/range_bands")
    sections = {
        "Scores": scores,
        "Loss terms": terms,
        "IoU by class": classes,
        "Throughput and schedule": [
            line(f"train/{k}") for k in ("frames_per_second", "lr", "stage")
        ],
        "Pictures": [panels.MediaBrowser(title=key, media_keys=[key]) for key in pictures],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"ringvox: {TASKS[task]}",
        sections=[
            workspaces.Section(name=name, panels=each, is_open=True)
            for name, each in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="trainer/global_step"),
        runset_settings=workspaces.RunsetSettings(filters=[workspaces.Config("task") == task]),
    )


def save(wanted: workspaces.Workspace, task: str) -> str:
    """Create the view, or update the one that an earlier call made. Returns its address."""
    wanted._internal_name = f"nw-ringvox{task}-v"  # the library would choose a new one each time
    try:
        view = workspaces.Workspace.from_url(wanted.url)
    except ValueError:  # there is none yet
        return wanted.save().url
    view.sections, view.settings = wanted.sections, wanted.settings
    view.runset_settings = wanted.runset_settings
    return view.save().url


if __name__ == "__main__":
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("entity", help="your W&B user or team")
    parser.add_argument("--project", default="ringvox")
    options = parser.parse_args()
    try:
        for task in TASKS:
            print(save(workspace(task, options.entity, options.project), task))
    except wandb.Error as error:
        sys.exit(f"error: {error}")
