"""A checkpoint's network, ready for scans in any sensor's conventions."""

import hashlib
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.checkpoint.file import NETWORKS, read_checkpoint
from ringvox.checkpoint.spec import ModelSpec
from ringvox.datasets import SemanticKittiReader
from ringvox.datasets.own import densified
from ringvox.devices import gpu_fault
from ringvox.drives.timeline import Sweeps
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose, apply_pose
from ringvox.inference.placement import placed
from ringvox.io.clouds import Cloud
from ringvox.io.clouds.arrays import cloud_of
from ringvox.models import Network
from ringvox.scans.conventions import Adapted, adapt, mount_text, options_spelled
from ringvox.sensors import Conventions
from ringvox.structures import Batch, Frame, Occupancy, Sensor, TaskName

if TYPE_CHECKING:
    from ringvox.inference.live import LiveDrive


@dataclass(frozen=True)
class PointLabels:
    labels: NDArray[np.uint8]  # (N,); 0 for a row without a return
    confidence: NDArray[np.float32]  # (N,) the class's probability
    notes: list[str]  # what was inferred about the input


@dataclass(frozen=True)
class VoxelLabels:
    predicted: Occupancy  # on the model's own grid
    input_from_grid: Pose  # with the scale of the input's units
    sensor_from_grid: Pose
    notes: list[str]

    @cached_property
    def occupancy(self) -> Occupancy:
        """On a grid that has the input's own axes, origin and units."""
        return placed(self.predicted, self.input_from_grid)

    @cached_property
    def centres(self) -> NDArray[np.float32]:
        """(M, 3) of the `predicted` voxels, in the grid's frame."""
        return self.predicted.grid.centres(self.predicted.voxels).numpy()


@dataclass(frozen=True)
class JointLabels(VoxelLabels, PointLabels):
    """Both."""


class Predictor:
    """`label_space.names` has the classes, and `label_space.grid` is set for occupancy. A joint
    model has one for each task in `label_spaces`."""

    def __init__(self, network: Network, spec: ModelSpec, device: str) -> None:
        self.network, self.spec, self.device = network.to(device).eval(), spec, device
        self.label_space, self.conventions = network.label_space, spec.conventions
        self.label_spaces = network.label_spaces

    def __call__(self, points: np.ndarray | Tensor, **options: Any) -> Any:
        """The uint8 class of each of (N, 4) points, or for occupancy of each voxel (X, Y, Z), in
        numpy or torch as the points are. A joint model gives both, as `seg` and `occ` of a dict."""
        result = self.predict(points, **options)
        found: dict[TaskName, Tensor] = {}
        if isinstance(result, PointLabels):
            found["seg"] = torch.from_numpy(result.labels)
        if isinstance(result, VoxelLabels):
            found["occ"] = result.occupancy.dense()
        labels = {
            task: ids.to(points.device) if isinstance(points, Tensor) else ids.numpy()
            for task, ids in found.items()
        }
        return labels if len(labels) > 1 else labels[self.label_space.task]

    def predict(
        self, points: np.ndarray | Tensor, sweeps: int | None = None, **conventions: Any
    ) -> PointLabels | VoxelLabels:
        """`points` are x, y, z and intensity, and perhaps the ring; or a structured array.

        With `sweeps=0`, a model that was trained on sweeps or images is given this scan alone.
        The other options are those of `Conventions`.
        """
        stated = self.conventions.updated(**conventions)
        with options_spelled("`{}`"):
            self.require_inputs(sweeps, drive=False)
            cloud = cloud_of_array(points, stated)
            adapted = adapt(cloud, stated, self.sensor(stated))
            return self.predict_adapted(adapted, len(cloud))

    def drive(self, sweeps: int | None = None, **options: Any) -> "LiveDrive":
        """For scans that arrive one by one, as in a live node. See `LiveDrive`."""
        from ringvox.inference.live import LiveDrive

        return LiveDrive(self, sweeps, **options)

    def require_inputs(self, sweeps: int | None, drive: bool, source: object = "This") -> None:
        """Refuse to give the model less than it was trained on, unless `sweeps` asks for that."""
        inputs = self.spec.inputs
        if sweeps is not None and sweeps < 0:
            raise ConfigError(f"There cannot be {sweeps} sweeps. Give --sweeps 0 or more.")
        if sweeps and not inputs.sweeps:
            raise ConfigError("The model was never trained with sweeps. Leave out --sweeps.")
        if sweeps and not drive:
            raise ConfigError(f"{source} is not a drive, so --sweeps cannot be {sweeps}. Give 0.")
        if sweeps is None and inputs.cameras and drive:
            raise ConfigError(
                f"The model was trained on {inputs}, and loses much of its score without images. "
                f"To label scans all the same, give --sweeps {inputs.sweeps}."
            )
        if sweeps is None and inputs.exceed_one_scan and not drive:
            raise ConfigError(
                f"The model was trained on {inputs}, and loses much of its score on one bare "
                f"scan. {source} is not a drive; to label it all the same, give --sweeps 0."
            )

    @torch.inference_mode()
    def predict_adapted(
        self,
        adapted: Adapted,
        rows: int,
        sweeps: Sweeps | None = None,
        vehicle_from_sensor: Pose | None = None,
    ) -> PointLabels | VoxelLabels:
        """For a cloud of this many `rows`, which is the newest of any `sweeps`."""
        spaces, inputs, scan = self.label_spaces, self.spec.inputs, adapted.scan
        if sweeps is not None and sweeps.count:
            scan = sweeps.merged(inputs.min_distance, whole="seg" in spaces)
        elif "seg" not in spaces:
            scan = scan.beyond(inputs.min_distance)
        model_from_grid = np.eye(4)
        if "occ" in spaces and (nominal := spaces["occ"].grid_from_lidar) is not None:
            pose = np.array(nominal, float)
            if vehicle_from_sensor is not None and spaces["occ"].benchmark != densified.BENCHMARK:
                pose = vehicle_from_sensor @ adapted.sensor_from_model
            scan, model_from_grid = scan.moved(partial(apply_pose, pose)), np.linalg.inv(pose)
        outputs = self.forward(Batch.collate([Frame("", scan)]).to(self.device))
        outputs = outputs if len(spaces) > 1 else {self.label_space.task: outputs}
        found: dict[str, Any] = {"notes": adapted.notes}
        if "occ" in spaces:
            found["predicted"] = outputs["occ"][0].to("cpu")
            found["input_from_grid"] = adapted.file_from_model @ model_from_grid
            found["sensor_from_grid"] = adapted.sensor_from_model @ model_from_grid
            if "seg" not in spaces:
                return VoxelLabels(**found)
        returns = adapted.scan.source_index.numpy()  # the key frame's points come first
        logits = outputs["seg"][: len(returns)].float()
        probability, best = (each.cpu().numpy() for each in logits.softmax(1).max(1))
        labels, confidence = np.zeros(rows, np.uint8), np.zeros(rows, np.float32)
        labels[returns], confidence[returns] = best + 1, probability
        return (JointLabels if "occ" in spaces else PointLabels)(labels, confidence, **found)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Any:
        """The network's. On a GPU ours run in float16, and again in float32 if that overflows."""
        if not batch.points.xyz.is_cuda or type(self.network) not in NETWORKS:
            return self.network(batch)
        totals = [batch.points.xyz.new_zeros(())]
        with ExitStack() as hooks, torch.autocast("cuda", torch.float16):
            for layer in self.network.class_layers():
                hook = layer.register_forward_hook(
                    lambda _, __, y: totals.append(y.sum(dtype=torch.float32))
                )
                hooks.enter_context(hook)
            result = self.network(batch)
        return result if torch.stack(totals).sum().isfinite() else self.network(batch)

    def sensor(self, conventions: Conventions) -> Sensor:
        """Without one, scans stay as they are, and only recovering rings needs a stand-in."""
        if self.spec.sensor is None and mount_text(conventions.updated(units="m")):
            raise ConfigError(
                "The model was trained on frames that did not name their sensor. Leave out height, "
                "forward, up and tilt, and give scans in the frame of those."
            )
        return self.spec.sensor or SemanticKittiReader.sensor

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its description and weights."""
        digest = hashlib.sha256(repr(self.spec).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def knows_mount(self) -> bool:
        """Whether its training scans were level and at a known height. A folder's need not be."""
        return self.spec.sensor is not None and self.label_space.benchmark != "folder"


def cloud_of_array(points: np.ndarray | Tensor, conventions: Conventions) -> Cloud:
    array = points.detach().cpu().numpy() if isinstance(points, Tensor) else np.asarray(points)
    if not array.dtype.names and (array.ndim != 2 or array.shape[1] < 3):
        raise ConfigError(f"The points are {array.shape}. Give (N, 4): x, y, z and intensity.")
    return cloud_of(array, "The array", "", conventions.columns)


def load(checkpoint: str | Path, device: str | None = None, trust: bool = False) -> Predictor:
    """A predictor from a checkpoint alone.

    Args:
        checkpoint: A file that `ringvox fit`, or any Trainer of a ringvox task, wrote; or the
            name of a published model.
        device: By default the GPU, if there is one.
        trust: Let the checkpoint name a network that is not ringvox's, which imports it.
    """
    saved = read_checkpoint(checkpoint, trust)
    network = saved.new_network(trust)
    if len(network.label_spaces) > 1 and not network.parts():
        raise DataError(f"{checkpoint} has several tasks. Use `Task.load_from_checkpoint`.")
    saved.load_into(network, prefix="network.")
    if device is None and (fault := gpu_fault()):
        warnings.warn(fault, stacklevel=2)
        device = "cpu"
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return Predictor(network, saved.spec, device)
    except (RuntimeError, AssertionError):
        raise ConfigError(f"There is no device {device} here. Give `cpu`.") from None
