"""The tensors of another toolbox's checkpoint, without running anything that it pickled."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringvox.errors import DataError

Renaming = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Patterns for the start of a tensor's name, each with what replaces it."""

_STORAGES = {
    "FloatStorage": torch.float32, "HalfStorage": torch.float16, "DoubleStorage": torch.float64,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
}  # fmt: skip


class Foreign(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    config: str  # mmengine stores its text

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
        with zipfile.ZipFile(path) as archive:
            contents = _InertUnpickler(archive).load()
        state = next(
            (contents[k] for k in ("state_dict", "model_state") if k in contents), contents
        )
        wrapped = all(name.startswith("module.") for name in state)  # by DDP
        tensors = {name[len("module.") * wrapped :]: tensor for name, tensor in state.items()}
        meta = contents.get("meta")
    except Exception:  # a pickle can fail in any way
        raise DataError(
            f"{path} is not a whole checkpoint in the zip format of torch 1.6 and later. "
            "Download it again, or save it again with torch.save."
        ) from None
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise DataError(f"{path} has no state_dict of tensors. Give a network's checkpoint.")
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise DataError(
            f"{path} has NaN or infinite values in {broken[0]}. Give another checkpoint."
        )
    config = meta.get("cfg") if isinstance(meta, Mapping) else None
    return Foreign(path, tensors, config if isinstance(config, str) else "")


class _Inert:
    """Stands for any class, function or object. It takes whatever a pickle does, and keeps none."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any, **__: Any) -> "_Inert":
        return _Inert()

    __setstate__ = __setitem__ = append = extend = add = __init__


class _InertUnpickler(pickle.Unpickler):
    """It imports nothing. `torch.load` either refuses unknown objects or runs them, and it runs a
    TorchScript archive, so it is not used."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        (name,) = (each for each in archive.namelist() if re.fullmatch(r"[^/]*/data\.pkl", each))
        super().__init__(BytesIO(archive.read(name)))
        self.archive, self.folder = archive, name.removesuffix(".pkl")
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda flat, offset, shape, strides, *_: _view(flat, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, saved: tuple) -> Tensor | None:
        _, dtype, key, _, size = saved
        if not isinstance(dtype, torch.dtype) or not size:
            return None
        if key not in self.storages:
            content = bytearray(self.archive.read(f"{self.folder}/{key}"))
            self.storages[key] = torch.frombuffer(content, dtype=dtype)
        return self.storages[key]


def _view(flat: Tensor | None, offset: int, shape: Any, strides: Any) -> Tensor | None:
    """`as_strided` checks the bounds. No weight repeats its storage."""
    if not isinstance(flat, Tensor) or prod(shape) > len(flat):
        return None
    return flat.as_strided(shape, strides, offset)
