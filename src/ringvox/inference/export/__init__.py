"""`ringvox.export`: write a model as one ONNX file of standard operators, and prove that file."""

import json
import time
from dataclasses import asdict, dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringvox.datasets.street import Street
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose, moved
from ringvox.inference.live import cloud_of_array
from ringvox.inference.predictor import Predictor, load
from ringvox.inference.results import PointLabels, VoxelLabels
from ringvox.io.clouds import read_cloud
from ringvox.io.files import write_file
from ringvox.models import PVP, LitePT, RapidSeg
from ringvox.scans.conventions import adapt_scan, level_axes
from ringvox.sensors import UNITS
from ringvox.structures import Scan

_LIBRARIES = "onnx", "onnxruntime", "onnxscript"
_LEAST_AGREEMENT = 0.995
_PROOF_COLUMNS = 1024  # of the generated scan


@dataclass(frozen=True)
class ExportResult:
    """The file that `ringvox.export` wrote, and how it did on the scan of its proof."""

    path: Path
    inputs: list[str]
    outputs: list[str]
    points: int  # in that scan
    agreement: dict[str, tuple[int, int]]  # by output: the labels that equal ringvox's, of how many
    seconds: float  # that onnxruntime took for it
    notes: list[str]  # sentences about what the file leaves out


def export(
    checkpoint: str | Path,
    out: str | Path,
    *,
    scan: str | Path | None = None,
    trust_checkpoint: bool = False,
) -> ExportResult:
    """Export a model to ONNX, as the command `ringvox export` does.

    The file is written only if onnxruntime gives ringvox's labels with it, for 99.5% of a scan's
    points and occupied voxels. No other thread may use ringvox meanwhile.

    Args:
        checkpoint: A checkpoint file, or the name of a published model.
        out: The `.onnx` file to write.
        scan: A scan file for the proof, in the checkpoint's conventions, in place of a generated
            scan.
        trust_checkpoint: Let the checkpoint name a network that is not ringvox's, which imports it.

    Raises:
        ConfigError: The model cannot be exported, or the extra `export` is not installed.
        DataError: An input cannot be read, or the file disagrees with ringvox.
        WriteError: The file cannot be written.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ConfigError(f"--out is {path}. Give a file that ends in .onnx.")
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise ConfigError(f"Export needs {missing[0]}. Run: pip install 'ringvox[export]'")
    from ringvox.inference.export.tracing import WholeModel, session_of, trace

    predictor = load(checkpoint, "cpu", trust_checkpoint)
    notes = _prepare(predictor, checkpoint)
    input_from_model = _input_from_model(predictor)
    feed = _as_inputs(_proof_scan(predictor, scan), predictor, input_from_model)
    if not len(feed["points"]):
        raise DataError(f"{scan} has no returns, which proves nothing. Give a whole scan.")
    expected = _ringvox_outputs(predictor, feed)
    if "occupancy" in expected and not expected["occupancy"].any():
        notes.append("The model finds no occupied voxel in the scan, so the proof says little.")

    model = WholeModel(predictor, np.linalg.inv(input_from_model))
    graph = trace(model, checkpoint)
    for key, value in _metadata(predictor, input_from_model).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content = graph.SerializeToString()

    session = session_of(content)
    feed = {name: feed[name] for name in model.input_names}
    seconds = []
    for _ in range(3):  # the first two runs set up the memory
        start = time.perf_counter()
        actual = session.run(list(expected), feed)
        seconds.append(time.perf_counter() - start)
    agreement = {}
    for (name, wanted), given in zip(expected.items(), actual, strict=True):
        labelled = (wanted > 0) | (given > 0)
        same, total = agreement[name] = int((wanted == given)[labelled].sum()), int(labelled.sum())
        if same < _LEAST_AGREEMENT * total:
            raise DataError(
                f"In ONNX, {checkpoint} gives ringvox's {name} for only {same:,} of {total:,} on "
                f"{scan or 'a generated scan'}, so nothing is written. Run it with `ringvox.load`."
            )
    write_file(path, content)
    names = model.input_names, model.output_names
    return ExportResult(path, *names, len(feed["points"]), agreement, min(seconds), notes)


def _prepare(predictor: Predictor, checkpoint: object) -> list[str]:
    """Refuse a network that has no ONNX form, and turn a C into its R. Return what to tell."""
    notes = []
    for part in predictor.network.modules():
        lacking = None
        if isinstance(part, PVP) and part.camera is not None:
            lacking = "cameras"
        elif isinstance(part, LitePT):
            lacking = "a LitePT"
        elif isinstance(part, RapidSeg) and part.variant == "pdd":
            lacking = "PDD's search of the whole scan"
        elif isinstance(part, RapidSeg) and part.predicting_stage == "class":
            part.predict_with_ring = True
            notes.append("The file has this C-RAPiD-Seg's first pass alone, R-RAPiD-Seg.")
        if lacking:
            raise ConfigError(
                f"{checkpoint} has {lacking}, which cannot be exported. Run it with `ringvox.load`."
            )
    inputs = predictor.spec.inputs
    if inputs.exceed_one_scan:
        notes.append(
            f"The file takes one scan, and the model always had {inputs.sweeps} sweeps, so it "
            "loses much of its score. Fine-tune it with --data.random_sweeps true."
        )
    elif inputs.sweeps:
        notes.append("The file takes one scan, without sweeps.")
    return notes


def _input_from_model(predictor: Predictor) -> Pose:
    """Return the (4, 4) transform from the model's frame to the axes and units of its own files."""
    conventions = predictor.conventions.updated(
        columns=None, intensity_field="none", ring_field="none"
    )
    nothing = cloud_of_array(np.zeros((0, 3)), conventions)
    return adapt_scan(nothing, conventions, predictor.sensor(conventions)).file_from_model


def _intensity_max(predictor: Predictor) -> float:
    conventions = predictor.conventions
    return conventions.intensity_max or predictor.sensor(conventions).max_intensity


def _proof_scan(predictor: Predictor, path: str | Path | None) -> Scan:
    """Read a scan into the model's frame, or simulate its sensor in a street."""
    conventions = predictor.conventions
    sensor = predictor.sensor(conventions)
    if path is not None:
        cloud = read_cloud(Path(path).expanduser(), conventions.columns)
        return adapt_scan(cloud, conventions, sensor).scan
    street = Street(np.random.default_rng(0))
    pose = street.vehicle_pose(0)
    pose[2, 3] += sensor.height
    rays = street.scan(pose, np.linspace(*sensor.elevation, sensor.beams), _PROOF_COLUMNS)
    xyz = rays.xyz @ level_axes(sensor.forward, "z")
    return Scan.from_sensor(*map(torch.from_numpy, (xyz, rays.reflectivity, rays.ring)))


def _as_inputs(scan: Scan, predictor: Predictor, input_from_model: Pose) -> dict[str, np.ndarray]:
    xyz = moved(input_from_model, scan.xyz.numpy())
    intensity = scan.reflectivity.numpy() * _intensity_max(predictor)
    return {"points": np.column_stack([xyz, intensity]).astype("f4"), "ring": scan.ring.numpy()}


def _ringvox_outputs(predictor: Predictor, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Label the file's inputs as `ringvox.load` does, by the names of the file's outputs."""
    result = predictor.predict(
        np.column_stack([feed["points"], feed["ring"].astype("f4")]),
        sweeps=0,
        columns="x,y,z,intensity,ring",
        intensity_field="none" if predictor.conventions.intensity_field == "none" else "intensity",
        intensity_max=_intensity_max(predictor),
        ring_field="ring",
    )
    outputs = {}
    if isinstance(result, PointLabels):
        outputs["labels"] = result.labels
    if isinstance(result, VoxelLabels):
        outputs["occupancy"] = result.predicted.dense().numpy()
    return outputs


def _metadata(predictor: Predictor, input_from_model: Pose) -> dict[str, Any]:
    """Describe the file's classes, grid and sensor as plain data; see docs/export.md."""
    sensor = predictor.spec.sensor
    facts: dict[str, Any] = {
        "ringvox": version("ringvox"),
        "model": predictor.network.title,
        "sensor": sensor and asdict(sensor),
        "conventions": asdict(predictor.conventions),
        "intensity_max": _intensity_max(predictor),
        "units_per_metre": 1 / UNITS[predictor.conventions.units],
        "input_from_vehicle": None,
    }
    if sensor and predictor.knows_mount:
        model_from_vehicle = np.eye(4)
        model_from_vehicle[:3, :3] = level_axes(sensor.forward, "z").T
        model_from_vehicle[2, 3] = -sensor.height
        facts["input_from_vehicle"] = (input_from_model @ model_from_vehicle).tolist()
    for task, space in predictor.label_spaces.items():
        output = "labels" if task == "seg" else "occupancy"
        facts[output] = {"names": space.names, "colours": space.colours}
        if space.grid is not None:
            model_from_grid = np.eye(4) if space.lidar_from_grid is None else space.lidar_from_grid
            input_from_grid = (input_from_model @ model_from_grid).tolist()
            facts["grid"] = asdict(space.grid) | {"input_from_grid": input_from_grid}
    return facts
