"""Runs part of an ONNX graph on one chunk of rows at a time, which bounds its memory.

`torch.export` cannot trace a loop whose length depends on the data. So it traces the loop's body
once, between two markers, and `add_loops` then moves those nodes into a `Loop`.
"""

from collections.abc import Callable

from onnxscript import ir
from onnxscript import opset20 as op
from torch import Tensor

from ringvox.inference.export.forms import Value, operator, some_rows

_BEGIN, _END = "the number of a chunk", "the results so far"


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """Apply `function` to `size` of the (N,) `rows` at a time, as a loop of the ONNX graph."""
    return _join_chunks(function(_one_chunk(rows, size)), rows, size)


@operator("(Tensor rows, int size) -> Tensor", lambda rows, _: rows.new_empty(some_rows()))
def _one_chunk(rows: Value, size: int) -> Value:
    number = op.Identity(op.Constant(value_int=0))
    number.producer().doc_string = _BEGIN
    start = op.Unsqueeze(op.Mul(number, size), [0])
    return op.Slice(rows, start, op.Add(start, size))


@operator(
    "(Tensor result, Tensor rows, int size) -> Tensor",
    lambda result, rows, _: result.new_empty(rows.shape[0], *result.shape[1:]),
)
def _join_chunks(result: Value, rows: Value, size: int) -> Value:
    count = op.Squeeze(op.Div(op.Add(op.Shape(rows), size - 1), size))
    nothing = op.ConstantOfShape([0, *result.shape[1:]], value=ir.tensor([0], result.dtype))
    end = op.Concat(nothing, result, count, axis=0)  # only its inputs matter
    end.producer().doc_string = _END
    return end


def add_loops(graph: ir.Graph) -> None:
    """Replace each pair of markers, and the nodes between that depend on the chunk, by a `Loop`."""
    body: dict[ir.Node, None] = {}  # an ordered set
    for node in list(graph):
        if node.doc_string == _END:
            _add_loop(graph, list(body), node)
            body = {}
        elif node.doc_string == _BEGIN or any(each in body for each in node.predecessors()):
            body[node] = None


def _add_loop(graph: ir.Graph, body: list[ir.Node], end: ir.Node) -> None:
    begin, *steps = body
    nothing, result, count = end.inputs
    assert result is not None and result.dtype is not None
    name = end.outputs[0].name
    number = ir.val(f"{name}_chunk", ir.DataType.INT64, [])
    goes_on = ir.val(f"{name}_goes_on", ir.DataType.BOOL, [])
    so_far = ir.val(f"{name}_so_far", result.dtype)
    begin.outputs[0].replace_all_uses_with(number)
    last = ir.node("Identity", [goes_on]), ir.node("Concat", [so_far, result], {"axis": 0})
    for node, value in zip(last, (goes_on, so_far), strict=True):
        node.outputs[0].name, node.outputs[0].type = f"{value.name}_next", value.type
    graph.remove(body)
    outputs = [node.outputs[0] for node in last]
    inner = ir.Graph([number, goes_on, so_far], outputs, nodes=[*steps, *last], name="chunk")
    loop = ir.node("Loop", [count, None, nothing], {"body": inner})
    ir.convenience.replace_nodes_and_values(graph, end, [end], [loop], end.outputs, loop.outputs)
