"""The tasks by name, and where the outputs of each go."""

from collections.abc import Collection, Sized
from typing import Literal

TaskName = Literal["seg", "occ"]
TaskChoice = Literal["seg", "occ", "joint"]


def tasks_of(choice: TaskChoice) -> list[TaskName]:
    return ["seg", "occ"] if choice == "joint" else [choice]


def choice_of(tasks: Collection[TaskName]) -> TaskChoice:
    return "joint" if len(tasks) > 1 else next(iter(tasks))


def subfolder(task: TaskName, tasks: Sized) -> str:
    """For a task's outputs: none, unless there are several tasks."""
    return task if len(tasks) > 1 else ""
