"""Vectors of float32 for numba, which by itself keeps no matrix tile in registers.

LLVM fits them to the CPU at hand. Offsets count floats from the start of a contiguous array, and
nothing checks them.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 32 if binding.get_host_cpu_features().get("avx512f") else 16  # two registers on x86

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType("float32_vector")


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]], inbounds=True)


def _vector_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(_address(context, builder, signature, args), _VECTOR.as_pointer())


@intrinsic
def zeros(_: Any) -> Any:
    return _vector(), lambda *_: ir.Constant(_VECTOR, None)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, *rest: Any) -> Any:
        return builder.load(_vector_address(context, builder, *rest), align=4)

    return _vector(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, _vector), generate


@intrinsic
def add_to(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _vector_address(context, builder, signature, args)
        builder.store(builder.fadd(builder.load(address, align=4), args[2]), address, align=4)

    return types.void(array, types.intp, _vector), generate


@intrinsic
def multiply_add(_: Any, array: Any, offset: Any, vector: Any, total: Any) -> Any:
    """The one float at `offset`, times `vector`, plus `total`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = builder.load(_address(context, builder, signature, args))
        first = builder.insert_element(ir.Constant(_VECTOR, None), scalar, ir.IntType(32)(0))
        all_first = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None)
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{WIDTH}f32"
        )
        return builder.call(fused, [builder.shuffle_vector(first, first, all_first), *args[2:]])

    return _vector(array, types.intp, _vector, _vector), generate
