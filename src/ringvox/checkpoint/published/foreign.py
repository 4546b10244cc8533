"""Reading another toolbox's checkpoint: its tensors, and the voxel size and classes it states.

mmengine and mmcv store their training config as Python source. It is searched as text, never run.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ringvox.checkpoint.published.inert import load_inert
from ringvox.datasets import READERS
from ringvox.datasets.label_spaces import own_classes
from ringvox.errors import ConfigError, DataError
from ringvox.structures import LabelSpace

_STATE_KEYS = ("state_dict", "model_state", "model_state_dict", "model", "net")
_WRAPPERS = ("module.", "model.")  # DDP's prefix, and a LightningModule's usual one
_NOT_CLASSES = {"unlabeled", "unlabelled", "ignore", "ignored", "noise"}
# mmdetection3d's spellings of SemanticKITTI's classes.
_SYNONYMS = {"bus": "other-vehicle", "trunck": "trunk", "terrian": "terrain"}


class ForeignCheckpoint(NamedTuple):
    """The contents of a checkpoint that another toolbox wrote."""

    path: Path
    tensors: dict[str, Tensor]  # the network's state_dict, under the toolbox's own names
    meta: Mapping[str, Any]  # mmengine's or mmcv's record of the training; otherwise empty


def read_foreign(path: Path) -> ForeignCheckpoint:
    """Read a checkpoint's tensors and metadata, without running any code pickled in it."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Check the path.")
    try:
        contents = load_inert(path)
        tensors = _without_wrappers(_state_dict(contents))
    except Exception:  # a pickle can fail in any way
        raise DataError(
            f"{path} is not a whole checkpoint that torch.save wrote. Download or save it again."
        ) from None
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise DataError(f"{path} has no state_dict of tensors. Give a network's checkpoint.")
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise DataError(
            f"{path} has NaN or infinite values in {broken[0]}. Give another checkpoint."
        )
    meta = contents.get("meta")
    return ForeignCheckpoint(path, tensors, meta if isinstance(meta, Mapping) else {})


def _state_dict(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    """Find the network's state_dict, which may be nested under any of the usual keys."""
    for key in _STATE_KEYS:
        if isinstance(contents.get(key), Mapping):
            return _state_dict(contents[key])
    return contents


def _without_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    """Strip the prefixes that DDP, Lightning and torch.compile add to the tensors' names."""
    # torch.compile adds `_orig_mod.` wherever a module was compiled.
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    for prefix in _WRAPPERS:
        if tensors and all(name.startswith(prefix) for name in tensors):
            return _without_wrappers({n.removeprefix(prefix): t for n, t in tensors.items()})
    return tensors


def stated_voxel_size(foreign: ForeignCheckpoint) -> float | None:
    """Read the voxel size in metres from a checkpoint's config; None if it states none."""
    config = _config(foreign)
    # The layer's setting comes first: a top-level variable may be left over from a base config.
    voxel_layer = config.partition("voxel_layer")[2]
    written = _value(voxel_layer, "voxel_size") or _value(config, "voxel_size")
    if written is None:
        return None
    try:
        (size,) = {float(side) for side in written.strip("[(]) \n,").split(",")}
    except ValueError:
        raise DataError(
            f"{foreign.path} has the voxel_size {' '.join(written.split())[:60]}, and ringvox "
            "takes only cubes. If they are cubes, give their side with --voxel_size."
        ) from None
    return size


def stated_classes(foreign: ForeignCheckpoint, outputs: int, usual: LabelSpace) -> LabelSpace:
    """Return the classes of a network's `outputs`: `usual`, unless the file names others."""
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


def _class_names(foreign: ForeignCheckpoint) -> list[str]:
    """Find the class names in a checkpoint's metadata or config; empty if it has none."""
    dataset = foreign.meta.get("dataset_meta")
    for holder in (dataset if isinstance(dataset, Mapping) else {}, foreign.meta):
        names = holder.get("classes") or holder.get("CLASSES")
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return list(names)
    written = _value(_config(foreign), "classes") or _value(_config(foreign), "class_names")
    return [name for _, name in re.findall(r"""(['"])(.+?)\1""", written or "")]


def _same_classes(names: list[str], label_space: LabelSpace) -> bool:
    """Check whether `names` are a label space's real classes in order, apart from spelling."""

    def normalised(name: str) -> str:
        return re.sub(r"[\W_]", "", _SYNONYMS.get(name.lower(), name.lower()))

    return list(map(normalised, names)) == list(map(normalised, label_space.names[1:]))


def _config(foreign: ForeignCheckpoint) -> str:
    """Return the text of a checkpoint's training config, without its comments."""
    text = str(foreign.meta.get("cfg") or foreign.meta.get("config") or "")
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def _value(config: str, key: str) -> str | None:
    """Return the text of the first list, tuple or number that `config` assigns to `key`."""
    listed = r"""[\[(](?:'[^']*'|"[^"]*"|[^\])'"])*[\])]"""
    found = re.search(rf"""\b{key}['"]?\s*[=:]\s*({listed}|[\d.][\w.+-]*)""", config)
    return found[1] if found else None
