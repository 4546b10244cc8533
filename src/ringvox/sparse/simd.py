"""SIMD operations on float32 for numba's loops, since numba keeps no matrix tile in registers.

LLVM compiles them for the CPU at hand. An offset counts floats from the start of a contiguous
array, and no bounds are checked.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8  # floats in an x86 register


@intrinsic(prefer_literal=True)
def add_tile(
    _: Any, height: Any, width: Any, left: Any, lefts: Any, stride: Any, right: Any, start: Any,
    depth: Any, result: Any, targets: Any, shift: Any, first: Any, stop: Any,
) -> Any:  # fmt: skip
    """Add one tile of a matrix product to `result`, accumulating in registers.

    For `height` rows i from `first`, but below `stop`, and for `width` columns j, with k < `depth`:

    result[targets[i] + shift + j] += sum_k left[lefts[i] + k*stride] * right[start + k*width + j]

    `height` and `width` must be constants. `lefts` must be valid for all `height` rows, even those
    past `stop`.
    """
    if not isinstance(height, types.IntegerLiteral) or not isinstance(width, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, columns = _VectorCode(context, builder, signature, args, LANES), width.literal_value
        _, _, left, lefts, stride, right, start, depth, result, targets, shift, first, stop = (
            code.args
        )
        rows = [builder.add(first, first.type(n)) for n in range(height.literal_value)]
        parts = [start.type(column) for column in range(0, columns, LANES)]
        starts = [builder.gep(left, [builder.load(builder.gep(lefts, [row]))]) for row in rows]
        sums = [
            [cgutils.alloca_once_value(builder, code.vector(None)) for _ in parts] for _ in rows
        ]
        with cgutils.for_range(builder, depth) as loop:
            offset = builder.add(start, builder.mul(loop.index, start.type(columns)))
            vectors = [code.load(right, builder.add(offset, part)) for part in parts]
            for own, totals in zip(starts, sums, strict=True):
                factor = builder.load(builder.gep(own, [builder.mul(loop.index, stride)]))
                for vector, total in zip(vectors, totals, strict=True):
                    builder.store(code.multiply_add(factor, vector, builder.load(total)), total)
        for row, totals in zip(rows, sums, strict=True):
            with builder.if_then(builder.icmp_signed("<", row, stop), likely=True):
                offset = builder.add(builder.load(builder.gep(targets, [row])), shift)
                for part, total in zip(parts, totals, strict=True):
                    place = result, builder.add(offset, part)
                    code.store(*place, builder.fadd(code.load(*place), builder.load(total)))

    index = types.intp
    arguments = left, lefts, index, right, index, index, result, targets, index, index, index
    return types.void(height, width, *arguments), generate


@intrinsic
def add_multiple(
    _: Any, result: Any, target: Any, factor: Any, values: Any, source: Any, count: Any
) -> Any:
    """Compute result[target + j] += factor * values[source + j], for j below `count`."""

    def step(code: "_VectorCode", j: Any) -> None:
        result, target, factor, values, source, _ = code.args
        target, vector = code.builder.add(target, j), code.load(values, code.builder.add(source, j))
        code.store(result, target, code.multiply_add(factor, vector, code.load(result, target)))

    index = types.intp
    return types.void(result, index, types.float32, values, index, index), _vector_loop(step)


@intrinsic
def add_products(
    _: Any, result: Any, target: Any, left: Any, first: Any, right: Any, second: Any, count: Any
) -> Any:
    """Compute result[target + j] += left[first + j] * right[second + j], for j below `count`."""

    def step(code: "_VectorCode", j: Any) -> None:
        places = [(code.args[n], code.builder.add(code.args[n + 1], j)) for n in (0, 2, 4)]
        total, one, other = (code.load(*place) for place in places)
        code.store(*places[0], code.multiply_add(one, other, total))

    index = types.intp
    return types.void(result, index, left, index, right, index, index), _vector_loop(step)


@intrinsic
def copy(_: Any, result: Any, target: Any, values: Any, source: Any, count: Any) -> Any:
    """Set result[target + j] = values[source + j], for j below `count`."""

    def step(code: "_VectorCode", j: Any) -> None:
        result, target, values, source, _ = code.args
        add = code.builder.add
        code.store(result, add(target, j), code.load(values, add(source, j)))

    index = types.intp
    return types.void(result, index, values, index, index), _vector_loop(step)


@intrinsic
def raise_to(_: Any, result: Any, target: Any, values: Any, source: Any, count: Any) -> Any:
    """Set result[target + j] to the larger of itself and values[source + j], for j < `count`."""

    def step(code: "_VectorCode", j: Any) -> None:
        own, other = ((code.args[n], code.builder.add(code.args[n + 1], j)) for n in (0, 2))
        code.store(*own, code.maximum(code.load(*own), code.load(*other)))

    index = types.intp
    return types.void(result, index, values, index, index), _vector_loop(step)


@intrinsic
def store_and_clear(
    _: Any, result: Any, target: Any, sums: Any, source: Any, scale: Any, shift: Any, floor: Any,
    count: Any,
) -> Any:  # fmt: skip
    """Store a row of sums with its epilogue applied, and reset those sums to zero.

    result[target + j] = max(sums[source + j] * scale[j] + shift[j], floor), for j below `count`.
    A NaN stays NaN.
    """

    def step(code: "_VectorCode", j: Any) -> None:
        result, target, sums, source, scale, shift, floor, _ = code.args
        builder, lower = code.builder, code.broadcast(floor)
        target, source = builder.add(target, j), builder.add(source, j)
        value = code.multiply_add(code.load(sums, source), code.load(scale, j), code.load(shift, j))
        code.store(result, target, code.maximum(value, lower))
        code.store(sums, source, code.vector(None))

    index = types.intp
    signature = types.void(result, index, sums, index, scale, shift, types.float32, index)
    return signature, _vector_loop(step)


def _vector_loop(step: Any) -> Any:
    """Generate a loop of `step` up to an intrinsic's last argument, in vectors of 8, 4 and then 1.

    numba's own loops take longer to start than a short row takes to process.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        count, start = args[-1], args[-1].type(0)
        for width in (8, 4, 1):
            code = _VectorCode(context, builder, signature, args, width)
            stop = builder.and_(count, count.type(-width))
            with cgutils.for_range_slice(builder, start, stop, count.type(width)) as (j, _):
                step(code, j)
            start = stop

    return generate


class _VectorCode:
    """Emits LLVM code for float32 vectors of one width. `args` holds each array as a pointer."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, width: int) -> None:
        self.builder, self.vector = builder, ir.VectorType(ir.FloatType(), width)
        self.args = [
            context.make_array(kind)(context, builder, arg).data
            if isinstance(kind, types.Array)
            else arg
            for kind, arg in zip(signature.args, args, strict=True)
        ]

    def load(self, array: Any, offset: Any) -> Any:
        return self.builder.load(self._address(array, offset), align=4)

    def store(self, array: Any, offset: Any, value: Any) -> None:
        self.builder.store(value, self._address(array, offset), align=4)

    def broadcast(self, value: Any) -> Any:
        if value.type == self.vector:
            return value
        first = self.builder.insert_element(self.vector(None), value, ir.IntType(32)(0))
        return self.builder.shuffle_vector(
            first, first, ir.VectorType(ir.IntType(32), self.vector.count)(None)
        )

    def multiply_add(self, factor: Any, vector: Any, total: Any) -> Any:
        kind, name = (
            ir.FunctionType(self.vector, [self.vector] * 3),
            f"llvm.fmuladd.v{self.vector.count}f32",
        )
        fused = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(fused, [self.broadcast(factor), vector, total])

    def maximum(self, value: Any, lower: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", value, lower), lower, value)

    def _address(self, array: Any, offset: Any) -> Any:
        return self.builder.bitcast(
            self.builder.gep(array, [offset], inbounds=True), self.vector.as_pointer()
        )
