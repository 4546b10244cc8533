"""The classes that two datasets share, by which a model of one is scored on the other."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ringvox.datasets import READERS
from ringvox.datasets.label_spaces import own_classes
from ringvox.devices import constant
from ringvox.errors import ConfigError
from ringvox.io.documents import read_yaml
from ringvox.options import as_list
from ringvox.recipes import CLASS_MAPS, find_built_in
from ringvox.structures import Frame, Labels, LabelSpace


class ClassMap:
    """Maps a model's classes and a dataset's onto shared ones. Any other class becomes 0.

    Args:
        name: A built-in map, or a YAML file with lines like `person: [person, pedestrian]`.
        predicted: The model's classes.
        true: The dataset's classes.

    Attributes:
        label_space: The shared classes, with the dataset's rule for scoring them.
    """

    def __init__(self, name: str, predicted: LabelSpace, true: LabelSpace) -> None:
        path = find_built_in(name, CLASS_MAPS, "class map")
        members = _read_members(path)
        spaces = [predicted, true, *(reader.label_space for reader in READERS.values())]
        known = {each for space in spaces for each in space.names[1:]}
        shared_of: dict[str, int] = {}
        for label, (shared, names) in enumerate(members.items(), 1):
            for each in names:
                if each not in known:
                    raise ConfigError(f"{path} names {each}, which neither side has. Mend it.")
                if shared_of.setdefault(each, label) != label:
                    raise ConfigError(f"{path} has {each} in two shared classes. Keep one.")
            for side, space in {"the model": predicted, "the dataset": true}.items():
                if set(names).isdisjoint(space.names[1:]):
                    raise ConfigError(
                        f"In {path}, {shared} has no class of {side}. Leave it out, or add one "
                        f"of: {', '.join(space.names[1:])}."
                    )
        self._of_predicted = [0, *(shared_of.get(each, 0) for each in predicted.names[1:])]
        self._of_true = [0, *(shared_of.get(each, 0) for each in true.names[1:])]
        colours = [true.colours[self._of_true.index(label)] for label in range(len(members) + 1)]
        self.label_space = replace(
            own_classes(list(members), fewest=1),
            benchmark=true.benchmark,
            colours=tuple(colours),
            absent_scores_zero=true.absent_scores_zero,
            also_reported=("fwiou",),
        )

    def of_predicted(self, labels: Labels) -> Tensor:
        """Map the model's (N,) classes to shared ones. One that becomes 0 is scored as a miss."""
        assert isinstance(labels, Tensor)
        return constant(self._of_predicted, labels)[labels]

    def with_shared_labels(self, frame: Frame) -> Frame:
        """Map a frame's point labels to the shared classes. One that becomes 0 is ignored."""
        labels = frame.scan.labels
        if labels is None:
            return frame
        shared = constant(self._of_true, labels)[labels]
        return replace(frame, scan=replace(frame.scan, labels=shared))


def _read_members(path: Path) -> dict[str, list[str]]:
    """Read each shared class's name, with the names of the classes that belong to it."""
    document = read_yaml(path, unique_keys=True)
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"{path} must hold lines like `person: [person, pedestrian]`.")
    return {str(shared): list(map(str, as_list(names))) for shared, names in document.items()}
