"""`ringvox.label`: run a model on files, folders and bags, and write the labelled scans."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, get_args

import torch

from ringvox.drives.drive import DriveOptions, DriveScan, RecordedDrive
from ringvox.drives.poses import ESTIMATE
from ringvox.drives.recording import Recording
from ringvox.errors import ConfigError
from ringvox.inference.inputs import (
    ScanOptions,
    ScanWalker,
    checked_option,
    checked_scan_options,
    require_choice,
)
from ringvox.inference.live import DriveLabeller
from ringvox.inference.outputs import OutputManifest
from ringvox.inference.outputs.folder import FolderOutput, GridFormat
from ringvox.inference.outputs.voxel_map import DriveMap, MapOutput
from ringvox.inference.predictor import Predictor, load
from ringvox.inference.results import PointLabels, VoxelLabels
from ringvox.inference.workers import Workers
from ringvox.io.clouds import Cloud, find_clouds, is_bag, read_cloud
from ringvox.io.clouds.cloud import explaining
from ringvox.io.manifest import MANIFEST, Facts, made_within, state_of
from ringvox.options import plain
from ringvox.pipeline import ahead

if TYPE_CHECKING:  # it needs the extra `scans`
    from ringvox.inference.outputs.mcap import McapOutput


@dataclass
class LabelResult:
    """The counts, files and failures of one call of `ringvox.label`."""

    inputs: list[Path]  # the scan files and bags that were found
    left_out: list[Path]  # the other files in the input folders
    labelled: int = 0  # scans that this call labelled
    already_labelled: int = 0  # scans whose copies an earlier run of the same job had written
    outputs: list[Path] = field(default_factory=list)  # the MCAP, or a folder for each task
    maps: list[Path] = field(default_factory=list)  # the map's parts; none if no scan had a pose
    failed: dict[Path, str] = field(default_factory=dict)  # each failed input's first error
    notes: list[str] = field(default_factory=list)  # sentences about the poses and the map


def label(
    checkpoint: str | Path | Predictor,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    map: str | Path | None = None,
    overwrite: bool = False,
    colour: bool = False,
    grid_format: GridFormat | None = None,
    sweeps: int | None = None,
    device: str | None = None,
    trust_checkpoint: bool = False,
    **options: Unpack[ScanOptions],
) -> LabelResult:
    """Label scans and drives with a model, as the command `ringvox label` does.

    Progress, and what is inferred about the inputs, is printed. A file or message that cannot be
    labelled is listed in the result, and the rest are still labelled. The same call finishes an
    interrupted run.

    Args:
        checkpoint: A checkpoint file, the name of a published model, or a model from `load`.
        inputs: One or more scan files, bags, or folders of them.
        out: A folder for the labelled copies, or a file that ends in `.mcap`.
        map: A `.ply` or `.pcd` file in which to gather the drive's labels as voxels.
        overwrite: Replace what a run with other inputs or options wrote, if it is unedited.
        colour: Add the classes' colours to the copies.
        grid_format: The format of an occupancy model's grids: `npy` (the default) or `ply`.
        sweeps: How many of the latest scans to add to each. By default they are as in training.
        device: The torch device to load the checkpoint on. By default the scans of long drives
            are shared among all the GPUs, if there are any.
        trust_checkpoint: Let the checkpoint name a network that is not ringvox's, which imports it.
        topic: The topic to read from bags. By default every topic of point clouds is read.
        poses: A file of poses, a topic, `estimate` or `none`. By default /tf, odometry or
            poses.txt is used if it fits the scans, and otherwise the poses are estimated.
        extrinsic: The LiDAR's x, y, z (metres), roll, pitch and yaw (degrees) in the IMU or
            vehicle that the poses are of.
        start: Leave out the scans before this time, in seconds from the first scan.
        end: Leave out the scans after this time, in seconds from the first scan.
        every: Label only every Nth scan. The others still serve as sweeps.
        height: The height of the scans' origin above the road, in metres. This option and those
            below default to what a drive shows, or else to the checkpoint's.
        forward: The axis that points ahead, such as `x` or `-y`.
        up: The axis that points up.
        tilt: The roll, pitch and yaw of those axes from level, in degrees.
        units: The units of x, y and z: `m`, `cm`, `mm` or `ft`.
        origin: The sensor's x, y and z in the files' coordinates.
        intensity_max: The intensity value that is full reflectivity.
        intensity_field: The name of the intensity field, or `none`.
        ring_field: The name of the ring field, or `none` to recover the rings.
        columns: The names of a bare array's columns in order, such as `x,y,z,_,intensity`.

    Returns:
        The numbers of scans, the paths that were written, and the inputs that failed.

    Raises:
        ConfigError: An option cannot work, or an output would replace a file that it may not.
            The message spells options as the command line does.
        DataError: The checkpoint cannot be read.
        WriteError: The MCAP or the map cannot be written.
    """
    require_choice("grid_format", grid_format, get_args(GridFormat))
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not given:
        raise ConfigError("There are no inputs. Give a scan file, a bag or a folder.")
    job = _LabelJob(
        given=[Path(path).expanduser() for path in given],
        out=Path(out).expanduser(),
        map_path=None if map is None else Path(map).expanduser(),
        overwrite=overwrite,
        colour=bool(colour),
        grid_format=grid_format,
        sweeps=checked_option("sweeps", sweeps),
        options=checked_scan_options(options),
    )
    if isinstance(checkpoint, Predictor):
        return job.run(checkpoint)
    predictor = load(checkpoint, device, trust_checkpoint)  # which is slow, so after the checks
    gpus = torch.cuda.device_count() if device is None and predictor.device == "cuda" else 0
    return job.run(
        predictor, [f"cuda:{n}" for n in range(gpus) if n != torch.cuda.current_device()]
    )


@dataclass
class _LabelJob:
    """One call of `label`. Building it finds and groups the inputs, and `run` labels them."""

    given: list[Path]
    out: Path
    map_path: Path | None
    overwrite: bool
    colour: bool
    grid_format: GridFormat | None
    sweeps: int | None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self.to_mcap = self.out.suffix.lower() == ".mcap" and not self.out.is_dir()
        self.copy_folders, left_out = _find_inputs(self.given, self.out)
        # An earlier run's map or MCAP may lie in an input folder.
        self.map_output = MapOutput(self.map_path) if self.map_path else None
        for earlier in self.map_output.earlier if self.map_output else ():
            self.copy_folders.pop(earlier, None)
        if self.to_mcap and self.out not in self.given:
            self.copy_folders.pop(self.out, None)
        one_drive = bool(self.to_mcap or self.map_path or self.options["poses"] == ESTIMATE)
        self.walker = ScanWalker(self.copy_folders, self.options, one_drive)
        self._require_one_drive()
        self.result = LabelResult(list(self.copy_folders), left_out, failed=self.walker.failed)
        self.mounts: list[Facts] = []  # of each drive, for the map's manifest
        self.drive_scans = 0  # the number that a complete map has

    def run(self, predictor: Predictor, spare_devices: Sequence[str] = ()) -> LabelResult:
        """Label every input, and then write the poses and the map."""
        spaces = predictor.label_spaces
        if self.colour and "seg" not in spaces:
            raise ConfigError("--colour is for labelled points. For grids, give --grid_format ply.")
        if self.grid_format and ("occ" not in spaces or self.to_mcap):
            raise ConfigError("--grid_format is for an occupancy model's folder. Leave it out.")
        self.predictor = predictor
        self.conventions = predictor.conventions.updated(**self.walker.stated)
        self.map = DriveMap(spaces) if self.map_output else None
        if self.map_output:
            self.map_output.claim(self._drive_facts(self.map_output.path.parent), self.overwrite)

        walker = self.walker
        with walker.progress_bar("Labelling", " scans"), ExitStack() as stack:
            output = self._open_output(stack)
            self.workers = stack.enter_context(Workers(predictor, spare_devices))
            for group, job in self._with_lone_scans_begun(output):
                # Among several inputs, one that the options do not suit fails alone.
                with walker.catching_errors(*group) if len(walker.groups) > 1 else nullcontext():
                    if isinstance(output, FolderOutput) and self._is_lone_scan(group):
                        self._label_lone_scan(group[0], job, output)
                    else:
                        self._label_group(group, output)
            self.result.notes += output.finish(walker.failures.total())
        self.result.outputs = output.paths
        if self.map and self.map_output:
            self._write_map(self.map, self.map_output)
        return self.result

    def _is_lone_scan(self, group: list[Path]) -> bool:
        """Whether a group is one scan file, and no option asks for its pose or for a map."""
        is_one_file = len(group) == 1 and not is_bag(group[0])
        return is_one_file and not self.walker.drive_options and not self.map

    def _with_lone_scans_begun(
        self, output: "FolderOutput | McapOutput"
    ) -> Iterator[tuple[list[Path], Future | None]]:
        """Yield each group. Several lone scans that have no copy yet are begun ahead, as jobs."""
        groups = self.walker.groups
        new = set()
        if isinstance(output, FolderOutput) and len(groups) > 1:
            new = {g[0] for g in groups if self._is_lone_scan(g) and not output.has_copy(g[0])}
        self._expect(len(new))

        def begin(path: Path) -> Future | None:
            return self.workers.submit(partial(self._predict_file, path)) if path in new else None

        return ahead(((group, begin(group[0])) for group in groups), self.workers.in_flight)

    def _expect(self, scans: int) -> None:
        for note in self.workers.expect(scans):
            self.walker.bar.write(note)

    def _predict_file(
        self, path: Path, model: Predictor
    ) -> tuple[Cloud, PointLabels | VoxelLabels]:
        cloud = read_cloud(path, self.conventions.columns)
        return cloud, model.predict_cloud(cloud, self.conventions)

    def _label_lone_scan(self, path: Path, job: Future | None, output: FolderOutput) -> None:
        """Label one scan file, which needs no poses, sweeps or map. Its `job` may have begun."""
        self.predictor.sensor(self.conventions)  # raises if the model cannot take a mount
        if path.exists():
            self.predictor.require_inputs(self.sweeps, drive=False, source=path)
        output.start_lone_scan(path, self.conventions)
        if output.needs(0):
            with self.walker.catching_errors(path):
                cloud, result = job.result() if job else self._predict_file(path, self.predictor)
                output.write_scan(0, cloud, result)
                self.walker.say_once(cloud.source, result.notes)
                self.result.labelled += 1
        else:
            self.result.already_labelled += 1
        self.walker.bar.update()
        output.end()

    def _label_group(self, group: list[Path], output: "FolderOutput | McapOutput") -> None:
        """Label a row of files, or each wanted topic of a bag."""
        top = None
        if len(self.walker.groups) == 1:
            top = next((path for path in self.given if path in group[0].parents), None)
        with ExitStack() as stack:
            recordings: list[Recording] = []
            with self.walker.catching_errors(*group):
                recordings = stack.enter_context(self.walker.open(group, top))
            if len(recordings) > 1 and (self.map or self.walker.pose_file):
                topics = ", ".join(recording.topic for recording in recordings)
                raise ConfigError(f"{group[0]} has several sensors. Choose a --topic: {topics}.")
            # No topic is labelled until the options are known to suit them all.
            drives = [self._checked_drive(recording, recordings) for recording in recordings]
            for drive in drives:
                self._label_drive(drive, output)

    def _checked_drive(self, recording: Recording, topics: list[Recording]) -> RecordedDrive:
        """Find a recording's poses and mount, and raise if the options do not suit it.

        `topics` has all the recordings of its bag, which an error offers instead.
        """
        stated = self.walker.stated if self.predictor.knows_mount else None
        try:
            sensor = self.predictor.sensor(self.conventions)
            drive = self.walker.drive(recording, sensor, self.conventions, stated)
            if len(recording) > 1 or recording.paths[0].exists():
                self.predictor.require_inputs(self.sweeps, drive.is_drive, recording)
        except ConfigError as error:
            if others := ", ".join(each.topic for each in topics if each is not recording):
                raise ConfigError(f"{error} Or give a --topic: {others}.") from None
            raise
        if used := [path.absolute() for path in recording.consulted]:  # such as poses.txt
            self.result.left_out = [p for p in self.result.left_out if p.absolute() not in used]
        if self.map and len(recording) > 1 and not drive.is_drive:
            raise ConfigError(f"{recording} is not a drive, so it has no map. Give its --poses.")
        return drive

    def _label_drive(self, drive: RecordedDrive, output: "FolderOutput | McapOutput") -> None:
        """Label the scans that the output lacks. Others are read only for sweeps or the map."""
        sweeps = self.sweeps if drive.is_drive else 0
        in_world = bool(drive.pose_source and drive.pose_source.sensor)  # the poses are a bag's own
        labeller = DriveLabeller(self.predictor, drive.mount, sweeps, self.map, in_world)
        output.start(drive)
        to_write = set(filter(output.needs, drive.wanted))
        to_predict = set(drive.wanted) if self.map else to_write
        to_read = drive.numbers if labeller.sweeps.count and to_predict else sorted(to_predict)
        self.drive_scans += len(drive.wanted)
        self.result.already_labelled += len(drive.wanted) - len(to_write)
        self.mounts.append(plain(drive.mount.conventions))
        workers = self.workers
        self._expect(len(to_predict))

        def begin(number: int, read: Callable[[], DriveScan]) -> tuple[Future, Future | None]:
            taken = workers.reader.submit(lambda: labeller.take(read(), number in to_predict))
            if number not in to_predict:
                return taken, None
            return taken, workers.submit(lambda model: labeller.predict(taken.result(), model))

        jobs = self.walker.walk(drive, to_read, begin, workers.in_flight, labeller.description)
        for number, (reading, predicting) in jobs:
            path = drive.recording.path(number)
            with self.walker.catching_errors(path, only_data=self.to_mcap):
                taken = reading.result()
                if predicting is not None:
                    result = predicting.result()
                    labeller.add_to_map(taken, result)
                if number in to_write:
                    output.write(taken.scan, result)
                    self.walker.say_once(taken.scan.cloud.source, result.notes)
                    self.result.labelled += 1
        output.end()

    def _open_output(self, stack: ExitStack) -> "FolderOutput | McapOutput":
        """Make the output. Closing `stack` removes the temporary files that it has left."""
        spaces = self.predictor.label_spaces
        if self.to_mcap:
            with explaining(self.out, "cannot be written", ""):
                from ringvox.inference.outputs.mcap import McapOutput
            job = self._drive_facts(self.out.parent)
            return McapOutput(spaces, self.walker.groups[0], self.out, job, self.overwrite, stack)
        return FolderOutput(
            spaces,
            self.copy_folders,
            stack.enter_context(OutputManifest(self.out)),
            self._facts(),
            self.overwrite,
            self.colour,
            self.grid_format or "npy",
        )

    def _write_map(self, drive_map: DriveMap, output: MapOutput) -> None:
        """Write the map's parts, and note where they are and how many scans they lack."""
        if drive_map.parts:
            failures = self.walker.failures.total()
            self.result.maps = output.write(drive_map, failures, mounts=self.mounts)
            where = ", ".join(map(str, self.result.maps))
            if len(self.result.maps) > 1:
                where += ", in parts, since the poses break"
            self.result.notes.append(f"The map is in {where}.")
        if missing := self.drive_scans - drive_map.scans:
            self.result.notes.append(
                f"The map lacks {missing:,} of the {self.drive_scans:,} scans, as said above."
            )

    def _require_one_drive(self) -> None:
        """Raise if an MCAP, a map or a file of poses is given, but the inputs are not one drive."""
        if self.to_mcap:
            subject = "An MCAP"
        elif self.map_path:
            subject = "A map"
        elif self.walker.pose_file:
            subject = "A file of poses"
        else:
            return
        if len(self.walker.groups) != 1:
            found = " and ".join(str(group[0]) for group in self.walker.groups[:2])
            raise ConfigError(
                f"{subject} is of one drive, but {found or 'these'} are not of one. Give one bag, "
                "or one sensor's files, as in scans/front_*.pcd."
            )

    def _facts(self) -> Facts:
        """Return the model and the options that decide a scan's labels, for a manifest."""
        return {
            "checkpoint": self.predictor.digest,
            "poses": self.options["poses"],
            "extrinsic": self.options["extrinsic"],
            "start": self.options["start"],
            "sweeps": self.sweeps,
            "colour": self.colour,
        }

    def _drive_facts(self, folder: Path) -> Facts:
        """Return all that decides an MCAP or a map in `folder`: `_facts`, and the whole drive."""
        files = list(self.walker.groups[0])
        if self.walker.pose_file:
            files.append(self.walker.pose_file)
        others = self.result.left_out
        files += [path for path in others if path.suffix == ".txt" and self.out not in path.parents]
        return {
            **self._facts(),
            "inputs": [os.path.relpath(path, folder) for path in self.given[:2]],
            "state": state_of(files),
            "topic": self.options["topic"],
            "conventions": self.walker.stated,
            **asdict(self.walker.drive_options or DriveOptions()),
        }


def _find_inputs(given: Sequence[Path], out: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Find the scan files and bags among and under the `given` paths.

    Returns the folder under `out` for each one's copy, which mirrors its place in its input folder;
    and the files that are not scans. What an earlier run made of the same folder is in neither.
    """
    folders: dict[Path, Path] = {}
    left_out = []
    for path in given:
        scans, others = find_clouds(path, skipped=[out])
        made = made_within(path)
        scans = [each for each in scans if each not in made]
        left_out += [each for each in others if each not in made and each.name != MANIFEST]
        for file in scans or [path]:  # a folder without scans fails later, when it is read
            folders[file] = out if file == path else out / file.parent.relative_to(path)
    if len({folder / file.name for file, folder in folders.items()}) < len(folders):
        # Two inputs have the same name, so keep enough of their folders to tell them apart.
        parents = {file: Path(os.path.normpath(file.absolute())).parent for file in folders}
        shared = os.path.commonpath(list(parents.values()))
        folders = {file: out / parent.relative_to(shared) for file, parent in parents.items()}
    return folders, left_out
