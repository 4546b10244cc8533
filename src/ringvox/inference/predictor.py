"""`ringvox.load`: a checkpoint's network, ready for scans in any sensor's conventions."""

import copy
import hashlib
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringvox.checkpoint.file import NETWORKS, read_checkpoint
from ringvox.checkpoint.spec import ModelSpec
from ringvox.datasets import SemanticKittiReader
from ringvox.datasets.own import densified
from ringvox.devices import gpu_fault
from ringvox.drives.sweeps import SweepBuffer
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose, apply_pose
from ringvox.inference.live import LiveDrive, cloud_of_array
from ringvox.inference.results import JointLabels, PointLabels, VoxelLabels
from ringvox.io.clouds import Cloud
from ringvox.models import Network
from ringvox.replay import Replay
from ringvox.replay.watch import replayable
from ringvox.scans.conventions import AdaptedScan, adapt_scan, mount_text, options_spelled
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Batch, Frame, Scan
from ringvox.task_names import TaskName


def load(checkpoint: str | Path, device: str | None = None, trust: bool = False) -> "Predictor":
    """Load a model for prediction, from its checkpoint alone.

    Args:
        checkpoint: A file that `ringvox fit`, or any Trainer of a ringvox task, wrote; or the
            name of a published model.
        device: The torch device to run on. By default it is the GPU, if there is one.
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


class Predictor:
    """A trained network that labels scans given as arrays. `ringvox.load` makes one.

    Attributes:
        label_space: The classes, in `names`; and for an occupancy model its `grid`.
        label_spaces: The label space of each task, `seg` or `occ`. A joint model has both.
        conventions: The units, axes and fields that scans have unless a call states others.
    """

    def __init__(self, network: Network, spec: ModelSpec, device: str) -> None:
        self.network = network.to(device).eval()
        self.spec = spec
        self.device = device
        self.label_space = network.label_space
        self.label_spaces = network.label_spaces
        self.conventions = spec.conventions
        self._replay = Replay(self.network)
        self._logit_sum = torch.zeros((), device=device)  # not finite if a logit overflows

    def __call__(self, points: np.ndarray | Tensor, **options: Any) -> Any:
        """Return only the uint8 class ids for a scan, in numpy or torch as the points are.

        They are (N,) for segmentation and (X, Y, Z) for occupancy. A joint model returns a dict
        with both, under `seg` and `occ`. The arguments are those of `predict`.
        """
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
        """Label one scan.

        Args:
            points: (N, 4) x, y, z and intensity, perhaps with the ring as a fifth column; or a
                structured array.
            sweeps: Give 0 to let a model that was trained on sweeps or images take a bare scan.
            **conventions: Fields of `Conventions`, such as `units="mm"` or `height=2.1`.

        Returns:
            `PointLabels` or `VoxelLabels`. A joint model's result has the attributes of both.
        """
        stated = self.conventions.updated(**conventions)
        with options_spelled("`{}`"):
            self.require_inputs(sweeps, drive=False)
            return self.predict_cloud(cloud_of_array(points, stated), stated)

    def drive(self, sweeps: int | None = None, **options: Any) -> LiveDrive:
        """Start labelling a drive whose scans arrive one by one. `LiveDrive` lists the options."""
        return LiveDrive(self, sweeps, **options)

    def predict_cloud(self, cloud: Cloud, conventions: Conventions) -> PointLabels | VoxelLabels:
        """Label one point cloud on its own, without sweeps."""
        adapted = adapt_scan(cloud, conventions, self.sensor(conventions))
        return self.predict_adapted(adapted, len(cloud), self.input_points(adapted))

    def input_points(self, adapted: AdaptedScan, sweeps: SweepBuffer | None = None) -> Scan:
        """Return the points that the network takes: a scan's, and those of any of its `sweeps`."""
        labels_points = "seg" in self.label_spaces
        min_distance = self.spec.inputs.min_distance
        if sweeps is not None and sweeps.count:
            return sweeps.merged(min_distance, whole=labels_points)
        return adapted.scan if labels_points else adapted.scan.beyond(min_distance)

    @torch.inference_mode()
    def predict_adapted(
        self,
        adapted: AdaptedScan,
        rows: int,
        scan: Scan,
        vehicle_from_sensor: Pose | None = None,
    ) -> PointLabels | VoxelLabels:
        """Label a scan that has already been converted to the model's frame and units.

        Args:
            adapted: The scan's returns, and the poses that lead back to its file and sensor.
            rows: The number of rows in the original cloud, with those that have no return.
            scan: Its `input_points`.
            vehicle_from_sensor: The sensor's (4, 4) pose in the vehicle, if it is known. It places
                a grid that a benchmark defines in the vehicle's frame.
        """
        spaces = self.label_spaces
        model_from_grid = np.eye(4)
        if "occ" in spaces and spaces["occ"].grid_from_lidar is not None:
            grid_from_model = np.array(spaces["occ"].grid_from_lidar, float)
            if vehicle_from_sensor is not None and spaces["occ"].benchmark != densified.BENCHMARK:
                grid_from_model = vehicle_from_sensor @ adapted.sensor_from_model
            scan = scan.moved(partial(apply_pose, grid_from_model))
            model_from_grid = np.linalg.inv(grid_from_model)

        returns = adapted.scan.source_index.numpy()
        batch = Batch.collate([Frame("", scan)]).to(self.device)
        found = self.forward(batch, partial(self._sent_to_host, len(returns)))

        fields: dict[str, Any] = {"notes": adapted.notes}
        if "occ" in spaces:
            fields["predicted"] = found["occ"].map(Tensor.clone)  # out of pinned memory
            fields["input_from_grid"] = adapted.file_from_model @ model_from_grid
            fields["sensor_from_grid"] = adapted.sensor_from_model @ model_from_grid
        if "seg" not in spaces:
            return VoxelLabels(**fields)
        probability, best = (each.numpy() for each in found["seg"])
        labels, confidence = np.zeros(rows, np.uint8), np.zeros(rows, np.float32)
        labels[returns], confidence[returns] = best + 1, probability
        return (JointLabels if "occ" in spaces else PointLabels)(labels, confidence, **fields)

    def _sent_to_host(self, points: int, outputs: Any) -> dict[TaskName, Any]:
        """Start copying a frame's occupancy, and its first points' confidence and best column."""
        if len(self.label_spaces) == 1:
            outputs = {self.label_space.task: outputs}

        def send(values: Tensor) -> Tensor:
            return values.to("cpu", non_blocking=values.is_cuda)

        found: dict[TaskName, Any] = {}
        if "occ" in outputs:
            found["occ"] = outputs["occ"][0].map(send)
        if "seg" in outputs:
            logits = outputs["seg"][:points].float()  # the points of any sweeps come after
            found["seg"] = [send(each) for each in logits.softmax(1).max(1)]
        return found

    @torch.inference_mode()
    def forward(self, batch: Batch, finish: Callable[[Any], Any] = lambda outputs: outputs) -> Any:
        """Run the network on a batch, and return `finish(outputs)` once the device has done it.

        On a GPU, ringvox's own networks run in float16, and again in float32 if a logit overflows.
        """
        if not batch.points.xyz.is_cuda:
            return finish(self.network(batch))
        if self.is_builtin:
            with self._replay.active(), torch.autocast("cuda", torch.float16), ExitStack() as hooks:
                total = self._logit_sum.zero_()
                for layer in self.network.class_layers():
                    hooks.enter_context(
                        layer.register_forward_hook(replayable(partial(_add, total)))
                    )
                result = finish(self.network(batch))
                if math.isfinite(total.item()):
                    return result
        result = finish(self.network(batch))
        self._logit_sum.item()  # waits for this stream alone, so another thread may be capturing
        return result

    @property
    def is_builtin(self) -> bool:
        """Whether the network's class is one of ringvox's own."""
        return type(self.network) in NETWORKS

    def copy_on(self, device: str) -> "Predictor":
        """Return the same model on another device."""
        return Predictor(copy.deepcopy(self.network), self.spec, device)

    def require_inputs(self, sweeps: int | None, drive: bool, source: object = "This") -> None:
        """Raise if `sweeps` cannot be met, or the model would silently lack its training's inputs.

        `drive` says whether the scans have poses. `source` names them in the message.
        """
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

    def sensor(self, conventions: Conventions) -> Sensor:
        """Return the sensor whose frame the model expects scans in.

        If the checkpoint names none, `conventions` may not state a mount, so scans keep their
        frame. SemanticKITTI's sensor then stands in, only to recover rings.
        """
        if self.spec.sensor is None and mount_text(conventions.updated(units="m")):
            raise ConfigError(
                "The model was trained on frames that did not name their sensor. Leave out height, "
                "forward, up and tilt, and give scans in the frame of those."
            )
        return self.spec.sensor or SemanticKittiReader.sensor

    @property
    def knows_mount(self) -> bool:
        """Whether the training scans were level and at a known height, as a user's need not be."""
        return self.spec.sensor is not None and self.label_space.benchmark != "folder"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the model's spec and weights, by which a manifest recognises it."""
        digest = hashlib.sha256(repr(self.spec).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _add(total: Tensor, _layer: object, _inputs: object, logits: Tensor) -> None:
    total.add_(logits.sum(dtype=torch.float32))
