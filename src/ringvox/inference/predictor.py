"""A checkpoint's network, ready for scans in any sensor's conventions."""

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from jsonargparse import ArgumentParser
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets import READERS
from ringvox.datasets.label_spaces import label_space_of
from ringvox.datasets.own.conventions import adapt
from ringvox.errors import ConfigError, DataError
from ringvox.inference.checkpoint_file import read_checkpoint, require_weights, saved_config
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.arrays import named_columns
from ringvox.io.clouds.cloud import Columns, columns_of
from ringvox.models import Network
from ringvox.sensors import Conventions
from ringvox.structures import Batch, Frame, LabelSpace, Occupancy, Sensor

Array = TypeVar("Array", np.ndarray, Tensor)


@dataclass(frozen=True)
class PointLabels:
    labels: NDArray[np.uint8]  # (N,); 0 for a row without a return
    confidence: NDArray[np.float32]  # (N,) the class's probability
    notes: list[str]  # what was inferred about the input


@dataclass(frozen=True)
class VoxelLabels:
    occupancy: Occupancy  # in the frame of the sensor that the model was trained on
    notes: list[str]


class Predictor:
    """`label_space.names` has the classes, and `label_space.grid` an occupancy model's grid."""

    def __init__(
        self, network: Network, sensor: Sensor, conventions: Conventions, min_distance: float = 0.0
    ) -> None:
        self.network, self.label_space = network.eval(), network.label_space
        self.sensor, self.conventions, self.min_distance = sensor, conventions, min_distance

    def __call__(self, points: Array, **conventions: Any) -> Array:
        """The uint8 class of each of (N, 4) points, or for occupancy of each voxel (X, Y, Z)."""
        result = self.predict(points, **conventions)
        labels = (
            torch.from_numpy(result.labels)
            if isinstance(result, PointLabels)
            else result.occupancy.dense()
        )
        return labels.to(points.device) if isinstance(points, Tensor) else labels.numpy()

    def predict(self, points: np.ndarray | Tensor, **conventions: Any) -> PointLabels | VoxelLabels:
        """`points` are x, y, z and intensity, and perhaps the ring; or a structured array.

        The options are those of `Conventions`.
        """
        array = points.detach().cpu().numpy() if isinstance(points, Tensor) else np.asarray(points)
        if not array.dtype.names and (array.ndim != 2 or array.shape[1] < 3):
            raise ConfigError(f"The points are {array.shape}. Give (N, 4): x, y, z and intensity.")
        require_scan_size("The array", len(array))
        columns = columns_of(array.reshape(-1)) if array.dtype.names else named_columns(array)
        return self.predict_columns(columns, replace(self.conventions, **conventions), "The array")

    @torch.inference_mode()
    def predict_columns(
        self,
        columns: Columns,
        conventions: Conventions,
        source: str,
        intensity_bits: int | None = None,
    ) -> PointLabels | VoxelLabels:
        scan, notes = adapt(columns, conventions, self.sensor, source, intensity_bits)
        device = self.network.stage_index.device
        if self.label_space.grid is not None:
            scan = scan.beyond(self.min_distance)
            (occupancy,) = self.network(Batch.collate([Frame(source, scan)]).to(device))
            return VoxelLabels(occupancy.map(Tensor.cpu), notes)
        logits = self.network(Batch.collate([Frame(source, scan)]).to(device))
        probability, best = logits.softmax(1).cpu().max(1)
        count, rows = len(next(iter(columns.values()))), scan.source_index.numpy()
        result = PointLabels(np.zeros(count, np.uint8), np.zeros(count, np.float32), notes)
        result.labels[rows], result.confidence[rows] = best.numpy() + 1, probability.numpy()
        return result


def load(checkpoint: str | Path, device: str | None = None, trust: bool = False) -> Predictor:
    """A predictor from a checkpoint alone.

    Args:
        checkpoint: A file that `ringvox fit` wrote.
        device: By default the GPU, if there is one.
        trust: Let the checkpoint name a network that is not ringvox's, which imports it.
    """
    path = Path(checkpoint).expanduser()
    saved, config = read_checkpoint(path), saved_config(path, trust)
    described, data = saved["ringvox"], config["data"]["init_args"]
    network = _build(config["model"]["init_args"]["network"], _label_space(path, described))
    weights = {name.removeprefix("network."): value for name, value in saved["state_dict"].items()}
    require_weights(path, weights, network.state_dict())
    network.load_state_dict(weights)
    try:
        network.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError):
        raise ConfigError(f"There is no device {device} here. Give `cpu`.") from None
    conventions = Conventions(**data.get("conventions", {}))
    return Predictor(
        network, Sensor(**described["sensor"]), conventions, data.get("min_distance", 0)
    )


def _label_space(path: Path, described: dict[str, Any]) -> LabelSpace:
    names = tuple(described["classes"])
    for reader in READERS.values():
        if reader.label_space.names == names:
            return reader.label_space
    if described["task"] != "seg":
        raise DataError(f"{path} is for a grid that ringvox does not know. Use `ringvox predict`.")
    data = described["config"]["data"]["init_args"]
    return label_space_of(data.get("classes", names[1:]), data.get("ignored", (0,)))


def _build(network: dict[str, Any], label_space: LabelSpace) -> Network:
    module, _, name = network["class_path"].rpartition(".")
    kind, parser = getattr(import_module(module), name), ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, skip={"label_space"})
    return kind(
        label_space, **parser.instantiate(parser.parse_object(network.get("init_args", {})))
    )
