"""Vectors of float32 for numba, which by itself keeps no matrix tile in registers.

LLVM fits them to the CPU at hand. Offsets count floats from the start of a contiguous array, and
nothing checks them.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8  # of one register on x86


@intrinsic(prefer_literal=True)
def add_tile(
    _: Any, height: Any, width: Any, left: Any, lefts: Any, stride: Any, right: Any, start: Any,
    depth: Any, result: Any, targets: Any, shift: Any, first: Any, stop: Any,
) -> Any:  # fmt: skip
    """For `height` rows i from `first` but below `stop`, and `width` columns j:

    result[targets[i] + shift + j] += sum_k left[lefts[i] + k stride] right[start + k width + j]

    `height` and `width` are constants. `lefts` must be valid for all those rows, even past `stop`.
    """
    if not isinstance(height, types.IntegerLiteral) or not isinstance(width, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, columns = _Vectors(context, builder, signature, args, LANES), width.literal_value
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
    """result[target + j] += factor values[source + j], for j below `count`."""

    def step(code: "_Vectors", j: Any) -> None:
        result, target, factor, values, source, _ = code.args
        target, vector = code.builder.add(target, j), code.load(values, code.builder.add(source, j))
        code.store(result, target, code.multiply_add(factor, vector, code.load(result, target)))

    index = types.intp
    return types.void(result, index, types.float32, values, index, index), _along_a_row(step)


@intrinsic
def add_products(
    _: Any, result: Any, target: Any, left: Any, first: Any, right: Any, second: Any, count: Any
) -> Any:
    """result[target + j] += left[first + j] right[second + j], for j below `count`."""

    def step(code: "_Vectors", j: Any) -> None:
        places = [(code.args[n], code.builder.add(code.args[n + 1], j)) for n in (0, 2, 4)]
        total, one, other = (code.load(*place) for place in places)
        code.store(*places[0], code.multiply_add(one, other, total))

    index = types.intp
    return types.void(result, index, left, index, right, index, index), _along_a_row(step)


@intrinsic
def copy(_: Any, result: Any, target: Any, values: Any, source: Any, count: Any) -> Any:
    """result[target + j] = values[source + j], for j below `count`."""

    def step(code: "_Vectors", j: Any) -> None:
        result, target, values, source, _ = code.args
        add = code.builder.add
        code.store(result, add(target, j), code.load(values, add(source, j)))

    index = types.intp
    return types.void(result, index, values, index, index), _along_a_row(step)


@intrinsic
def raise_to(_: Any, result: Any, target: Any, values: Any, source: Any, count: Any) -> Any:
    """result[target + j] = max(result[target + j], values[source + j]), for j below `count`."""

    def step(code: "_Vectors", j: Any) -> None:
        own, other = ((code.args[n], code.builder.add(code.args[n + 1], j)) for n in (0, 2))
        code.store(*own, code.at_least(code.load(*own), code.load(*other)))

    index = types.intp
    return types.void(result, index, values, index, index), _along_a_row(step)


@intrinsic
def move_out(
    _: Any,
    result: Any,
    target: Any,
    sums: Any,
    source: Any,
    scale: Any,
    shift: Any,
    floor: Any,
    count: Any,
) -> Any:
    """result[target + j] = max(sums[source + j] scale[j] + shift[j], floor), for j below `count`.

    A NaN stays. Those sums are then zero.
    """

    def step(code: "_Vectors", j: Any) -> None:
        result, target, sums, source, scale, shift, floor, _ = code.args
        builder, least = code.builder, code.splat(floor)
        target, source = builder.add(target, j), builder.add(source, j)
        value = code.multiply_add(code.load(sums, source), code.load(scale, j), code.load(shift, j))
        code.store(result, target, code.at_least(value, least))
        code.store(sums, source, code.vector(None))

    index = types.intp
    signature = types.void(result, index, sums, index, scale, shift, types.float32, index)
    return signature, _along_a_row(step)


def _along_a_row(step: Any) -> Any:
    """A loop up to the last argument, in vectors of 8, then 4, then 1. numba's own loops take
    longer to start than a short row takes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        count, start = args[-1], args[-1].type(0)
        for width in (8, 4, 1):
            code = _Vectors(context, builder, signature, args, width)
            stop = builder.and_(count, count.type(-width))
            with cgutils.for_range_slice(builder, start, stop, count.type(width)) as (j, _):
                step(code, j)
            start = stop

    return generate


class _Vectors:
    """Writes LLVM's code for vectors of one width. In `args`, an array is a pointer."""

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

    def splat(self, value: Any) -> Any:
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
        return self.builder.call(fused, [self.splat(factor), vector, total])

    def at_least(self, value: Any, least: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", value, least), least, value)

    def _address(self, array: Any, offset: Any) -> Any:
        return self.builder.bitcast(
            self.builder.gep(array, [offset], inbounds=True), self.vector.as_pointer()
        )
