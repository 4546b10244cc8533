"""A model along a drive: it keeps the sweeps, and adds each result to a map."""

from ringvox.datasets.superimposing import beyond_vehicle
from ringvox.drives.mount import Mount
from ringvox.drives.recorded import Step
from ringvox.drives.timeline import Sweeps
from ringvox.geometry import moved
from ringvox.inference.predictor import PointLabels, Predictor, VoxelLabels
from ringvox.inference.voxel_map import DriveMap
from ringvox.scans.conventions import Adapted


class DriveLabeller:
    """By default sweeps span the time that they did in training. A number of `sweeps` means the
    latest scans, as it does for a dataset. The `map` is in the first scan's frame; or
    `in_world`, in that which the poses were given in."""

    def __init__(
        self,
        predictor: Predictor,
        mount: Mount,
        sweeps: int | None,
        map: DriveMap | None = None,
        in_world: bool = False,
    ) -> None:
        self.predictor, self.mount, self.map, spec = predictor, mount, map, predictor.spec
        self.sensor, self._in_world = predictor.sensor(mount.conventions), in_world
        count, period = (
            (spec.inputs.sweeps, spec.sweep_period) if sweeps is None else (sweeps, None)
        )
        self.sweeps = Sweeps(count, period)

    @property
    def description(self) -> str:
        count, period = self.sweeps.count, self.sweeps.period
        if count and period:
            span = f"the last {count * period:.2g} s, as in training"
            return f"Each scan has up to {count} sweep{'s' * (count > 1)}, from {span}."
        return f"Each scan has up to {count} sweep{'s' * (count > 1)}, the latest." * bool(count)

    def take(self, step: Step) -> Adapted:
        """Each scan in turn, even if it is not to be labelled: it is a sweep of the next."""
        self.sweeps.add(adapted := step.adapted(self.mount, self.sensor), step.fix)
        return adapted

    def predict(self, step: Step, adapted: Adapted) -> PointLabels | VoxelLabels:
        """For the scan that was taken last."""
        vehicle, fix = self.mount.vehicle_from_sensor, step.fix
        result = self.predictor.predict_adapted(adapted, len(step.cloud), self.sweeps, vehicle)
        if self.map is None or (placed := fix.given if self._in_world else fix.pose) is None:
            return result
        part = self.map.part(fix.part, placed[:3, 3])
        if isinstance(result, VoxelLabels):
            grid, pose = result.predicted.grid, placed @ result.sensor_from_grid
            part.add(moved(pose, result.centres), result.predicted.labels.numpy())
            part.cover(grid, pose)
        else:
            scan = adapted.scan.select(beyond_vehicle(adapted.scan.xyz, self.sensor.forward))
            xyz = moved(placed @ adapted.sensor_from_model, scan.xyz.numpy())
            part.add(xyz, result.labels[scan.source_index.numpy()])
        return result
