"""`ringvox label`."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from tqdm import tqdm

from ringvox.checkpoint.published.downloads import MODELS
from ringvox.cli.drives import (
    Progress,
    add_drive_options,
    drive_options,
    typed_conventions,
    with_axes_joined,
)
from ringvox.cli.trust import TRUST, take_trust
from ringvox.devices import keep_freed_memory
from ringvox.drives.recorded import ESTIMATE, RecordedDrive
from ringvox.drives.recording import (
    Recording,
    group_files,
    open_recordings,
    require_bag_for_topic,
)
from ringvox.errors import ConfigError, DataError
from ringvox.inference.drive_labeller import DriveLabeller
from ringvox.inference.labelling import Copies, GridFormat, list_inputs
from ringvox.inference.predictor import Predictor, load
from ringvox.inference.voxel_map import DriveMap, MapFiles
from ringvox.io.clouds import is_bag, left_out_notes
from ringvox.io.clouds.cloud import explaining
from ringvox.io.manifest import Facts, Manifest, state_of
from ringvox.options import plain

if TYPE_CHECKING:
    from ringvox.inference.bag_output import BagOutput


def run(command: str, args: list[str]) -> None:
    trusted, args = take_trust(args)
    options = _parser(command).parse_args(with_axes_joined([TRUST, *args] if trusted else args))
    keep_freed_memory()
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread may; it lets a draft be removed
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _stop))
        try:
            _Job(options).run()
        except KeyboardInterrupt:
            print("Stopped. The same command finishes the run.", file=sys.stderr)
            sys.exit(130)


def _stop(*_: object) -> None:
    raise KeyboardInterrupt


class _Job:
    def __init__(self, options: Namespace) -> None:
        self.options, self.out = options, options.out.expanduser()
        self.given = [path.expanduser() for path in options.inputs]
        self.to_bag = self.out.suffix.lower() == ".mcap" and not self.out.is_dir()
        self.inputs, self.left_out = list_inputs(self.given, self.out)
        self.map_path = options.map and options.map.expanduser()
        if self.map_path:
            for earlier in MapFiles(self.map_path, {}, overwrite=True).earlier:
                self.inputs.pop(earlier, None)
        if self.to_bag and self.out not in self.given:
            self.inputs.pop(self.out, None)  # an earlier run's, in the folder that is labelled
        self.drive_options = drive_options(options)
        self.pose_file = self.drive_options.pose_file
        needs_one = self.to_bag or self.map_path or self.pose_file
        self.groups = group_files(self.inputs, bool(needs_one) or options.poses == ESTIMATE)
        require_bag_for_topic(self.groups, options.topic)
        if len(self.groups) != 1 and needs_one:
            needs = "An MCAP" if self.to_bag else "A map" if self.map_path else "A file of poses"
            found = " and ".join(str(group[0]) for group in self.groups[:2])
            raise ConfigError(
                f"{needs} is of one drive, but {found or 'these'} are not of one. Give one bag, or "
                "one sensor's files, as in scans/front_*.pcd."
            )
        self.predictor: Predictor = load(
            options.checkpoint, options.device, options.trust_checkpoint
        )
        spaces = self.predictor.label_spaces
        if options.colour and "seg" not in spaces:
            raise ConfigError("--colour is for labelled points. For grids, give --grid_format ply.")
        if options.grid_format and ("occ" not in spaces or self.to_bag):
            raise ConfigError("--grid_format is for an occupancy model's folder. Leave it out.")
        self.typed = typed_conventions(options)
        self.conventions = self.predictor.conventions.updated(**self.typed)
        self.map, self.done = DriveMap(spaces) if self.map_path else None, 0
        self.mounts: list[Facts] = []
        self.found = self.wanted = 0  # scans: with a copy from an earlier run, and in all

    def run(self) -> None:
        files = sum(not is_bag(path) for path in self.inputs)
        bar = tqdm(desc="Labelling", total=files, unit=" scans", leave=False, disable=None)
        path, overwrite = self.map_path, self.options.overwrite
        map_files = path and MapFiles(path, self._job(path.parent), overwrite)
        with bar, ExitStack() as stack:
            output, progress = self._output(stack), Progress(bar)
            # Among several inputs, one that the options do not suit fails alone.
            guard = progress.carrying_on if self.groups[1:] else lambda *_: nullcontext()
            for group in self.groups:
                with ExitStack() as opened, guard(*group):
                    recordings = self._recordings(group, opened, progress)
                    # No topic is labelled until the options are known to suit them all.
                    for drive in [self._drive(each, recordings) for each in recordings]:
                        self._label(drive, output, progress)
            lines = output.finish(progress.faults.total())
        if self.map and self.map.parts:
            written = map_files.write(self.map, progress.faults.total(), mounts=self.mounts)
            parts = ", in parts, since the poses break" * (len(written) > 1)
            lines.append(f"The map is in {', '.join(map(str, written))}{parts}.")
        if self.map and (lacks := self.wanted - self.map.scans):
            lines.append(f"The map lacks {lacks:,} of the {self.wanted:,} scans, as said above.")
        for line in [*left_out_notes(self.left_out), *lines]:
            print(line)
        places = f" into {output}" if self.done else ""
        found = f" An earlier run had labelled {self.found:,}." * bool(self.found)
        print(f"Labelled {self.done:,} scan{'s' * (self.done != 1)}{places}.{found}")
        if failed := len(progress.faults):
            raise DataError(f"{failed:,} of the {len(self.inputs):,} inputs failed, as said above.")
        if self.map and not self.map.parts:
            raise DataError(f"No scan has a pose, so there is no {path}. Give --poses.")

    def _job(self, folder: Path | None = None) -> Facts:
        """What decides the labels. For a file in a `folder` that has the whole drive, that too."""
        options, names = self.options, ("poses", "extrinsic", "start", "sweeps", "colour")
        job = {"checkpoint": self.predictor.digest, **{n: getattr(options, n) for n in names}}
        if folder is None:
            return job
        texts = [
            path for path in self.left_out if path.suffix == ".txt" and self.out not in path.parents
        ]
        inputs = [*self.groups[0], *filter(None, [self.pose_file]), *texts]
        job |= {"inputs": [os.path.relpath(path, folder) for path in self.given[:2]]}
        job |= {"state": state_of(inputs), "topic": options.topic, "conventions": self.typed}
        return job | plain(self.drive_options)

    def _output(self, stack: ExitStack) -> "Copies | BagOutput":
        spaces, options, out = self.predictor.label_spaces, self.options, self.out
        if not self.to_bag:
            manifest, job = stack.enter_context(Manifest(out)), self._job()
            grids: GridFormat = options.grid_format or "npy"
            return Copies(
                spaces, self.inputs, manifest, job, options.overwrite, options.colour, grids
            )
        with explaining(out, "cannot be written", ""):
            from ringvox.inference.bag_output import BagOutput
        return BagOutput(
            spaces, self.groups[0], out, self._job(out.parent), options.overwrite, stack
        )

    def _recordings(
        self, group: list[Path], stack: ExitStack, progress: Progress
    ) -> list[Recording]:
        folders = (path for path in self.given if path in group[0].parents)
        top, recordings = next(folders, None) if len(self.groups) == 1 else None, []
        with progress.carrying_on(*group):
            recordings = stack.enter_context(open_recordings(group, top, self.options.topic))
        if recordings[1:] and (self.map or self.pose_file):
            topics = ", ".join(recording.topic for recording in recordings)
            raise ConfigError(f"{group[0]} has several sensors. Choose a --topic: {topics}.")
        return recordings

    def _drive(self, recording: Recording, topics: list[Recording]) -> RecordedDrive:
        predictor, given = self.predictor, self.typed if self.predictor.knows_mount else None
        try:
            sensor = predictor.sensor(self.conventions)
            drive = RecordedDrive(recording, sensor, self.conventions, given, self.drive_options)
            if len(recording) > 1 or recording.paths[0].exists():
                predictor.require_inputs(self.options.sweeps, drive.is_drive, recording)
        except ConfigError as error:
            others = ", ".join(each.topic for each in topics if each is not recording)
            raise ConfigError(f"{error}{f' Or give a --topic: {others}.' * bool(others)}") from None
        if consulted := [path.absolute() for path in recording.consulted]:
            self.left_out = [path for path in self.left_out if path.absolute() not in consulted]
        if self.map and len(recording) > 1 and not drive.is_drive:
            raise ConfigError(f"{recording} is not a drive, so it has no map. Give its --poses.")
        return drive

    def _label(
        self, drive: RecordedDrive, output: "Copies | BagOutput", progress: Progress
    ) -> None:
        sweeps = self.options.sweeps if drive.is_drive else 0
        in_world = bool(drive.reading and drive.reading.sensor)
        labeller = DriveLabeller(self.predictor, drive.mount, sweeps, self.map, in_world)
        output.start(drive)
        unwritten = set(filter(output.needs, drive.wanted))
        predicted = set(drive.wanted) if self.map else unwritten
        self.wanted += len(drive.wanted)
        self.found += len(drive.wanted) - len(unwritten)
        self.mounts.append(plain(drive.mount.conventions))
        numbers = drive.numbers if labeller.sweeps.count and predicted else sorted(predicted)
        for step in progress.steps(drive, numbers, labeller.description):
            with progress.carrying_on(drive.recording.path(step.number), stops=self.to_bag):
                adapted = labeller.take(step)
                if step.number in predicted:
                    result = labeller.predict(step, adapted)
                if step.number in unwritten:
                    output.write(step, result)
                    progress.say_once(step.cloud.source, result.notes)
                    self.done += 1
        output.end()


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"ringvox {command}", description="Label your own scans and drives.")
    add = parser.add_argument
    add("checkpoint", help=f"a file, or one of: {', '.join(MODELS)}")
    add("inputs", nargs="+", type=Path, help="files, folders and bags")
    add("--out", type=Path, required=True, help="a folder for the labelled copies, or a FILE.mcap")
    add("--map", type=Path, help="also gather the drive into this .ply or .pcd of voxels")
    add("--overwrite", action="store_true", help="replace what another run wrote, if unedited")
    add("--colour", "--color", action="store_true", help="give the copies the classes' colours")
    add("--grid_format", choices=get_args(GridFormat), help="by default npy")
    add(
        "--sweeps", type=int, help="how many of the latest scans to add; by default, as in training"
    )
    add("--device", help="by default the GPU, if there is one")
    add(TRUST, action="store_true", help="import a network that is not ringvox's")
    add_drive_options(parser, "as a drive shows them, or else the checkpoint's")
    return parser
