"""The tensors of another toolbox's checkpoint, without running anything that it pickled."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringvox.errors import DataError

Renaming = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Patterns for the start of a tensor's name, each with what replaces it."""


class Foreign(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    config: str  # mmengine stores its text

    def renamed(self, renaming: Renaming, toolbox: str) -> dict[str, Tensor]:
        """Every tensor, by the first pattern that fits it."""
        renamed = {}
        for name, tensor in self.tensors.items():
            rule = next((rule for rule in renaming if re.match(rule[0], name)), None)
            if rule is None:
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
        with zipfile.ZipFile(path) as archive:
            # torch would hand a TorchScript archive to its compiler.
            if archive.testzip() or any("constants.pkl" in name for name in archive.namelist()):
                raise zipfile.BadZipFile
        with warnings.catch_warnings(action="ignore"):
            contents = torch.load(path, "cpu", _INERT_PICKLE, weights_only=False)
        state = next(
            (contents[k] for k in ("state_dict", "model_state") if k in contents), contents
        )
        tensors = {name.removeprefix("module."): tensor for name, tensor in state.items()}
        meta = contents.get("meta")
    except Exception:  # a pickle can fail in any way
        raise DataError(
            f"{path} is not a whole checkpoint as torch.save writes it. Download it again."
        ) from None
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise DataError(f"{path} has no state_dict of tensors. Give a network's checkpoint.")
    config = meta.get("cfg") if isinstance(meta, Mapping) else None
    return Foreign(path, tensors, config if isinstance(config, str) else "")


class _Inert:
    """Stands for any class, function or object. It takes whatever a pickle does, and keeps none."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any, **__: Any) -> "_Inert":
        return _Inert()

    __setstate__ = __setitem__ = append = extend = add = __init__


class _InertUnpickler(pickle.Unpickler):
    """It imports nothing. What it hands out is made anew, so altering that is harmless."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _view(
                storage, offset, shape, strides
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})


def _view(storage: torch.TypedStorage, offset: int, shape: Any, strides: Any) -> Tensor:
    """`as_strided` checks the bounds."""
    flat = torch.empty(0, dtype=storage.dtype).set_(storage.untyped())
    return flat.as_strided(shape, strides, offset)


_INERT_PICKLE = SimpleNamespace(__name__="inert", Unpickler=_InertUnpickler)
