"""Lay out a W&B workspace for each task.

    python scripts/dashboard.py ENTITY [--project ringvox]

It needs `wandb login`, and the `dashboard` extra, which `make install` includes.
"""

import sys
from argparse import ArgumentParser

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

TASKS = {"seg": "Segmentation", "occ": "Occupancy"}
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

    occupancy = task == "occ"
    bands = [lines("val/range_iou"), lines("val/range_miou")] if occupancy else []
    pictures = ["prediction", "view_3d", "class_radar", *(["range_bands"] if occupancy else [])]
    sections = {
        "Scores": [line("val/miou"), *([line("val/iou")] if occupancy else []), *bands],
        "Loss terms": [line("train/loss"), *(line(f"train/loss_{t}") for t in _LOSS_TERMS[task])],
        "IoU by class": [lines("val/class_iou")],
        "Throughput and schedule": [
            line(f"train/{k}") for k in ("frames_per_second", "lr", "stage")
        ],
        "Pictures": [panels.MediaBrowser(title=k, media_keys=[f"val/{k}"]) for k in pictures],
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


if __name__ == "__main__":
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("entity", help="your W&B user or team")
    parser.add_argument("--project", default="ringvox")
    options = parser.parse_args()
    try:
        for task in TASKS:
            print(workspace(task, options.entity, options.project).save().url)
    except wandb.Error as error:
        sys.exit(f"error: {error}")
