"""The names of the tasks, and the folder that each task's outputs go to."""

from collections.abc import Collection, Sized
from typing import Literal

TaskName = Literal["seg", "occ"]  # label every point, or every voxel
TaskChoice = Literal["seg", "occ", "joint"]  # "joint" is both tasks in one model


def tasks_of(choice: TaskChoice) -> list[TaskName]:
    """List the tasks that a choice stands for: both for `joint`, and otherwise just itself."""
    return ["seg", "occ"] if choice == "joint" else [choice]


def choice_of(tasks: Collection[TaskName]) -> TaskChoice:
    """Name a set of tasks: `joint` for both, and otherwise the only one."""
    return "joint" if len(tasks) > 1 else next(iter(tasks))


def subfolder(task: TaskName, tasks: Sized) -> str:
    """Name the subfolder for a task's outputs: the task, or "" if it is the only one of `tasks`."""
    return task if len(tasks) > 1 else ""
