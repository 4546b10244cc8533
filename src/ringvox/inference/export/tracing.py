"""Traces a model, from a scan's raw points to its labels, into an ONNX graph."""

import io
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor, nn

from ringvox.devices import constant
from ringvox.errors import ConfigError
from ringvox.geometry import Pose, apply_pose
from ringvox.inference.export import operators
from ringvox.inference.export.chunks import add_loops
from ringvox.inference.export.forms import OPSET, TRANSLATIONS
from ringvox.inference.export.stand_ins import standing_in
from ringvox.inference.predictor import Predictor
from ringvox.scans.fields import TYPICAL_REFLECTIVITY
from ringvox.structures import Batch, Scan

REACH = (250.0, 250.0, 50.0)  # metres; the look-up tables grow with the space that points span
_TRACED_POINTS = 100
_OUTPUTS = {"seg": ("labels", "confidence"), "occ": ("occupancy",)}
_ERRORS_ONLY = 3  # onnxruntime's level of logging


class WholeModel(nn.Module):
    """A network with what `Predictor` does around it, as a function of tensors."""

    def __init__(self, predictor: Predictor, model_from_input: Pose) -> None:
        super().__init__()
        self.network = predictor.network
        self.spec = predictor.spec
        self.model_from_input = model_from_input
        self.input_names = ["points"]
        parts = self.network.modules()
        if not predictor.is_builtin or any(
            getattr(each, "has_descriptor", False) for each in parts
        ):
            self.input_names.append("ring")
        self.output_names = [name for task in predictor.label_spaces for name in _OUTPUTS[task]]

    def forward(self, points: Tensor, ring: Tensor | None = None) -> tuple[Tensor, ...]:
        """Label (N, 4) points. The results are those of `output_names`."""
        spaces = self.spec.label_spaces
        stored = points[:, :3]
        xyz = apply_pose(self.model_from_input, stored)
        is_return = (xyz.abs() < constant(REACH, xyz)).all(1) & (stored != 0).any(1)
        if "seg" not in spaces:
            is_return &= xyz[:, :2].abs().amax(1) >= self.spec.inputs.min_distance
        rows = operators.rows_where(is_return)
        frame = torch.zeros_like(rows)
        reflectivity = self._reflectivity(points[:, 3].take(rows))
        ring = frame if ring is None else ring.take(rows)
        scan = Scan(xyz.index_select(0, rows), reflectivity, ring, frame.float(), rows)
        if "occ" in spaces and spaces["occ"].grid_from_lidar is not None:
            scan = scan.moved(partial(apply_pose, np.array(spaces["occ"].grid_from_lidar, float)))

        outputs = self.network(Batch(("",), (rows.shape[0],), scan, frame))
        if len(spaces) == 1:
            outputs = dict.fromkeys(spaces, outputs)
        results = []
        if "seg" in spaces:
            probability, best = outputs["seg"].softmax(1).max(1)
            for values in ((best + 1).byte(), probability):
                results.append(values.new_zeros(points.shape[0]).scatter(0, rows, values))
        if "occ" in spaces:
            results.append(outputs["occ"][0].dense())
        return tuple(results)

    def _reflectivity(self, intensity: Tensor) -> Tensor:
        """Scale (N,) intensities as the checkpoint states; or else from 0-255, if they exceed 1."""
        conventions = self.spec.conventions
        if conventions.intensity_field == "none":
            return torch.full_like(intensity, TYPICAL_REFLECTIVITY)
        intensity = intensity.where(intensity.abs() < math.inf, 0)
        exceed_one = (intensity > 1).sum() > ((intensity > 0) & (intensity < 1)).sum()
        full = conventions.intensity_max or torch.where(exceed_one, 255.0, 1.0)
        return (intensity / full).clamp(0, 1)


def trace(model: WholeModel, source: object) -> onnx.ModelProto:
    """Trace a model for any number of points. `source` names its checkpoint in an error."""
    example = torch.ones(_TRACED_POINTS, 4), torch.ones(_TRACED_POINTS, dtype=torch.long)
    inputs = example[: len(model.input_names)]
    shapes = [{0: torch.export.Dim("N")}] * len(inputs)
    try:
        with _quietly():
            with torch.no_grad(), standing_in():
                program = torch.export.export(model.eval(), inputs, dynamic_shapes=shapes)
            exported = torch.onnx.export(
                program,
                input_names=model.input_names,
                output_names=model.output_names,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # onnxruntime does it in a tenth of the time
                verbose=False,
            )
        assert exported is not None
        add_loops(exported.model.graph)
        return _folded(_cleaned(exported.model))
    except Exception as error:  # a user's own module can raise anything
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200].rstrip(".")
        raise ConfigError(
            f"{source} cannot be exported ({cause}). Run it with `ringvox.load`."
        ) from error
    finally:
        operators.forget_graph()


def session_of(content: bytes, folded_copy: Path | None = None) -> onnxruntime.InferenceSession:
    """Open a model on the CPU. Perhaps save a copy, with constants folded by standard operators."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    if folded_copy:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_copy)
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _cleaned(model: ir.Model) -> onnx.ModelProto:
    """Remove what the trace has noted: source paths, and sizes that assume two rows or more."""
    graph = model.graph
    nodes = list(graph.all_nodes())
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in nodes for v in n.outputs)]
    for each in (model, graph, *nodes, *values):
        each.metadata_props.clear()
    for value in values:
        if value.shape is None or value.shape.is_static():
            continue
        if value.is_graph_input() or value in graph.outputs:
            value.shape = ir.Shape(["N", *value.shape[1:]]) if value.graph is graph else None
        else:
            value.shape = None
    return ir.to_proto(model)


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute a graph's constant parts now, so that a session starts quickly."""
    nodes = math.inf
    with tempfile.TemporaryDirectory() as folder:
        while len(model.graph.node) < nodes:
            nodes = len(model.graph.node)
            session_of(model.SerializeToString(), path := Path(folder, "model.onnx"))
            model = onnx.load(path)
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.add(domain="", version=OPSET)
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's logs, warnings and dumps of graphs, none of which a user can act on."""
    earlier = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)
