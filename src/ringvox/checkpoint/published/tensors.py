"""The network's tensors in another toolbox's checkpoint, however it wrapped them."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ringvox.checkpoint.published.inert import load_inert
from ringvox.errors import DataError

Renaming = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Patterns for the start of a tensor's name, each with what replaces it."""

_STATE_KEYS = ("state_dict", "model_state", "model_state_dict", "model", "net")
_WRAPPERS = ("module.", "model.")  # DDP's prefix, and a LightningModule's usual one


class Foreign(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    meta: Mapping[str, Any]  # what mmengine and mmcv store of the training

    def renamed(self, renaming: Renaming, toolbox: str) -> dict[str, Tensor]:
        """Every tensor, by the first pattern that fits it."""
        renamed = {}
        for name, tensor in self.tensors.items():
            rule = next((rule for rule in renaming if re.match(rule[0], name)), None)
            if rule is None or re.sub(*rule, name, count=1) in renamed:
                raise DataError(
                    f"{self.path} is like {toolbox}, but has {name}, which that has no place for. "
                    "Give a checkpoint of the plain network."
                )
            renamed[re.sub(*rule, name, count=1)] = tensor
        return renamed


def read_foreign(path: Path) -> Foreign:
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
    return Foreign(path, tensors, meta if isinstance(meta, Mapping) else {})


def _state_dict(contents: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _STATE_KEYS:
        if isinstance(contents.get(key), Mapping):
            return _state_dict(contents[key])
    return contents


def _without_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    """torch.compile adds `_orig_mod.` wherever a module was compiled."""
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    for prefix in _WRAPPERS:
        if tensors and all(name.startswith(prefix) for name in tensors):
            return _without_wrappers({n.removeprefix(prefix): t for n, t in tensors.items()})
    return tensors
