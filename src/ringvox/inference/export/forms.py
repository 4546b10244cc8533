"""Gives a torch operator a form in standard ONNX operators, and has helpers for writing one."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset20 as op

Value = Any  # a tensor of the ONNX graph

OPSET = op.version
END = 2**62  # of a slice
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
"""The ONNX form of each operator that is ours, or for which torch's own is slow or unsafe."""


def operator(schema: str, traced: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a torch operator of an ONNX form. `traced` gives empty results of the right shapes."""

    def register(form: Callable[..., Any]) -> Any:
        name = f"ringvox::{form.__name__}"
        torch.library.define(name, schema)
        torch.library.register_fake(name, traced)
        return translates(getattr(torch.ops.ringvox, form.__name__).default)(form)

    return register


def translates(*targets: Any) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as the ONNX form of torch operators, and return the first of those."""

    def register(form: Callable[..., Any]) -> Any:
        TRANSLATIONS.update(dict.fromkeys(targets, form))
        return targets[0]

    return register


def some_rows() -> torch.SymInt:
    """Return a size that depends on the data. The trace takes the branches for two rows or more."""
    return torch.library.get_ctx().new_dynamic_size(min=2)


def ints(*values: int) -> Value:
    return op.Constant(value_ints=values)


def filled(shape: Value, value: float, dtype: ir.DataType) -> Value:
    return op.ConstantOfShape(shape, value=ir.tensor([value], dtype))


def flat(values: Value) -> Value:
    return op.Reshape(values, [-1])


def take(table: Value, indices: Value) -> Value:
    """Index a one-dimensional table. `Gather` takes five times as long over single numbers."""
    return op.Reshape(op.GatherElements(table, flat(indices)), op.Shape(indices), allowzero=1)


def counting(count: Value) -> Value:
    return op.Range(0, op.Squeeze(count), 1)
