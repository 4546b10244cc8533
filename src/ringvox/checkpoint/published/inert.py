"""A reader for `torch.save` files that never imports or runs anything pickled in them.

`torch.load` cannot do this: it either refuses unknown objects or runs them, and it runs a
TorchScript archive.
"""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "FloatStorage": torch.float32, "HalfStorage": torch.float16, "DoubleStorage": torch.float64,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ShortStorage": torch.int16, "CharStorage": torch.int8, "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool, "UntypedStorage": torch.uint8,
}  # fmt: skip


def load_inert(path: Path) -> Any:
    """Load a file's tensors and plain data. Every other object becomes an empty placeholder."""
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            return _load_zip(zipfile.ZipFile(file))
        return _load_legacy(file, path.stat().st_size)


def _load_zip(archive: zipfile.ZipFile) -> Any:
    """Load the format of torch 1.6 and later: a zip of one pickle and a file for each storage."""
    (name,) = (each for each in archive.namelist() if re.fullmatch(r"[^/]*/data\.pkl", each))
    folder = name.removesuffix(".pkl")
    unpickler = _Unpickler(
        archive.open(name), lambda key, _: bytearray(archive.read(f"{folder}/{key}"))
    )
    return unpickler.load()


def _load_legacy(file: IO[bytes], file_size: int) -> Any:
    """Load torch's older format, which mmengine still uses: five pickles, then the storages."""
    buffers: dict[str, bytearray] = {}

    def reserve(key: str, size: int) -> bytearray:
        if size + sum(map(len, buffers.values())) > file_size:
            raise EOFError
        return buffers.setdefault(key, bytearray(size))

    def next_pickle() -> Any:
        return _Unpickler(file, reserve).load()

    if next_pickle() != _LEGACY_MAGIC:
        raise pickle.UnpicklingError
    _protocol, _system, contents, keys = (next_pickle() for _ in range(4))
    for key in keys:
        file.read(8)  # the storage's length, which the pickle also gave
        buffer = buffers.pop(key, bytearray())
        if file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError
    if buffers or file.read(1):
        raise pickle.UnpicklingError
    return contents


class _Inert:
    """A placeholder for any class, function or object. It ignores whatever a pickle does."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any, **__: Any) -> "_Inert":
        return _Inert()

    __setstate__ = __setitem__ = append = extend = add = __init__


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds tensors and `OrderedDict`s, and `_Inert` for any other global.

    `buffer_of` returns a storage's memory, given its key and its size in bytes.
    """

    def __init__(self, file: IO[bytes], buffer_of: Callable[[str, int], bytearray]) -> None:
        super().__init__(file, encoding="latin1")
        self.buffer_of = buffer_of
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.storage") and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda flat, offset, shape, strides, *_: _view(flat, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, saved: tuple) -> Tensor | None:
        if saved[0] != "storage":  # the legacy format also lists the classes of pickled modules
            return saved[1]
        _, dtype, key, _, size, *_ = saved
        if not isinstance(dtype, torch.dtype) or not size:
            return None
        if key not in self.storages:
            buffer = self.buffer_of(key, size * dtype.itemsize)
            self.storages[key] = torch.frombuffer(buffer, dtype=dtype)
        return self.storages[key]


def _view(flat: Tensor | None, offset: int, shape: Any, strides: Any) -> Tensor | None:
    """Rebuild a tensor from its flat storage, or return None if it has more values than that.

    No real weight repeats its storage, and `as_strided` checks the bounds.
    """
    if not isinstance(flat, Tensor) or prod(shape) > len(flat):
        return None
    return flat.as_strided(shape, strides, offset)
