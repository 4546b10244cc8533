"""What a checkpoint of mmengine or mmcv states of its training. Its config is read as text."""

import re
from collections.abc import Mapping

from ringvox.checkpoint.published.tensors import Foreign
from ringvox.datasets import READERS
from ringvox.datasets.label_spaces import own_classes
from ringvox.errors import ConfigError, DataError
from ringvox.structures import LabelSpace

_NOT_CLASSES = {"unlabeled", "unlabelled", "ignore", "ignored", "noise"}
# mmdetection3d's spellings of SemanticKITTI's classes.
_SYNONYMS = {"bus": "other-vehicle", "trunck": "trunk", "terrian": "terrain"}


def stated_voxel_size(foreign: Foreign) -> float | None:
    """In metres; None if the file does not say."""
    config = _config(foreign)
    # A variable of that name may be left over from a config that this one overrides.
    written = _value(config.partition("voxel_layer")[2], "voxel_size")
    if (written := written or _value(config, "voxel_size")) is None:
        return None
    try:
        (size,) = {float(side) for side in written.strip("[(]) \n,").split(",")}
    except ValueError:
        raise DataError(
            f"{foreign.path} has the voxel_size {' '.join(written.split())[:60]}, and ringvox "
            "takes only cubes. If they are cubes, give their side with --voxel_size."
        ) from None
    return size


def stated_classes(foreign: Foreign, outputs: int, usual: LabelSpace) -> LabelSpace:
    """The classes of the network's `outputs`: the `usual` ones, unless the file names others."""
    names = _class_names(foreign)
    if len(names) == outputs + 1:
        names = [name for name in names if name.lower() not in _NOT_CLASSES]
    if not names or _same_classes(names, usual):
        return usual
    if len(names) != outputs:
        raise DataError(
            f"{foreign.path} names {len(names)} classes, but its network has {outputs}. "
            "Save it with one name for each, as meta['dataset_meta']['classes']."
        )
    for reader in READERS.values():
        if _same_classes(names, reader.label_space):
            raise DataError(
                f"{foreign.path} has the classes of {reader.label_space.benchmark}, and its inputs "
                f"are known only for {usual.benchmark}. Give one that was trained on that."
            )
    try:
        return own_classes(names)
    except ConfigError:
        raise DataError(
            f"{foreign.path} repeats a class's name, or has too few or too many. Save it with "
            "other names, as meta['dataset_meta']['classes']."
        ) from None


def _class_names(foreign: Foreign) -> list[str]:
    dataset = foreign.meta.get("dataset_meta")
    for holder in (dataset if isinstance(dataset, Mapping) else {}, foreign.meta):
        names = holder.get("classes") or holder.get("CLASSES")
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return list(names)
    written = _value(_config(foreign), "classes") or _value(_config(foreign), "class_names")
    return [name for _, name in re.findall(r"""(['"])(.+?)\1""", written or "")]


def _same_classes(names: list[str], label_space: LabelSpace) -> bool:
    def spelled(name: str) -> str:
        return re.sub(r"[\W_]", "", _SYNONYMS.get(name.lower(), name.lower()))

    return list(map(spelled, names)) == list(map(spelled, label_space.names[1:]))


def _config(foreign: Foreign) -> str:
    text = str(foreign.meta.get("cfg") or foreign.meta.get("config") or "")
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def _value(config: str, key: str) -> str | None:
    """The first list, tuple or number that is assigned to `key`, as it is written."""
    listed = r"""[\[(](?:'[^']*'|"[^"]*"|[^\])'"])*[\])]"""
    found = re.search(rf"""\b{key}['"]?\s*[=:]\s*({listed}|[\d.][\w.+-]*)""", config)
    return found[1] if found else None
