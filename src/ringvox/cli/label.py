"""`ringvox label`."""

import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from tqdm import tqdm

from ringvox.checkpoint.published.downloads import MODELS
from ringvox.cli.drives import Progress, add_drive_options, typed_conventions, with_axes_joined
from ringvox.cli.trust import TRUST, take_trust
from ringvox.datasets.own.mount import Mount
from ringvox.datasets.own.playback import Playback
from ringvox.datasets.own.pose_choice import ESTIMATE
from ringvox.datasets.own.recording import (
    Recording,
    group_files,
    open_recordings,
    require_bag_for_topic,
)
from ringvox.errors import ConfigError, DataError
from ringvox.hardware import keep_freed_memory
from ringvox.inference.drive_labeller import DriveLabeller
from ringvox.inference.labelling import Copies, GridFormat, list_inputs
from ringvox.inference.predictor import Predictor, load
from ringvox.inference.voxel_map import DriveMap, require_free_map
from ringvox.io.clouds import is_bag, left_out_notes
from ringvox.io.clouds.cloud import explaining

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
            print(
                "Stopped. Each copy that was written is whole; nothing else was.", file=sys.stderr
            )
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
            for earlier in require_free_map(self.map_path, options.overwrite):
                self.inputs.pop(earlier, None)
        if self.to_bag and self.out not in self.given:
            self.inputs.pop(self.out, None)  # an earlier run's, in the folder that is labelled
        self.pose_file = options.poses and Path(options.poses).expanduser().is_file()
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
        self.conventions = replace(self.predictor.conventions, **self.typed)
        self.map, self.done = DriveMap(spaces) if self.map_path else None, 0

    def run(self) -> None:
        files = sum(not is_bag(path) for path in self.inputs)
        bar = tqdm(desc="Labelling", total=files, unit=" scans", leave=False, disable=None)
        with bar, ExitStack() as stack:
            output, progress = self._output(stack), Progress(bar)
            # Among several inputs, one that the options do not suit fails alone.
            guard = progress.carrying_on if self.groups[1:] else lambda *_: nullcontext()
            for group in self.groups:
                with ExitStack() as opened, guard(*group):
                    recordings = self._recordings(group, opened, progress)
                    # No topic is labelled until the options are known to suit them all.
                    for playback in [self._playback(each, recordings) for each in recordings]:
                        self._label(playback, output, progress)
            lines = output.finish()
        if self.map and self.map.parts:
            written = self.map.save(self.map_path, self.options.overwrite)
            parts = ", in parts, since the poses break" * (len(written) > 1)
            lines.append(f"The map is in {', '.join(map(str, written))}{parts}.")
        for line in [*left_out_notes(self.left_out), *lines]:
            print(line)
        places = f" into {output}" if self.done else ""
        print(f"Labelled {self.done:,} scan{'s' * (self.done != 1)}{places}.")
        if failed := len(progress.faults):
            raise DataError(f"{failed:,} of the {len(self.inputs):,} inputs failed, as said above.")

    def _output(self, stack: ExitStack) -> "Copies | BagOutput":
        spaces, options = self.predictor.label_spaces, self.options
        if not self.to_bag:
            grids: GridFormat = options.grid_format or "npy"
            return Copies(spaces, self.inputs, self.out, options.overwrite, options.colour, grids)
        with explaining(self.out, "cannot be written", ""):
            from ringvox.inference.bag_output import BagOutput
        return BagOutput(spaces, self.groups[0][0], self.out, options.overwrite, stack)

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

    def _playback(self, recording: Recording, topics: list[Recording]) -> Playback:
        try:
            playback = Playback(recording, self.options.poses, self.conventions)
            if playback.first is not None or len(recording) > 1:
                self.predictor.require_inputs(self.options.sweeps, playback.is_drive, recording)
        except ConfigError as error:
            others = ", ".join(each.topic for each in topics if each is not recording)
            raise ConfigError(f"{error}{f' Or give a --topic: {others}.' * bool(others)}") from None
        if consulted := [path.absolute() for path in recording.consulted]:
            self.left_out = [path for path in self.left_out if path.absolute() not in consulted]
        if self.map and len(recording) > 1 and not playback.is_drive:
            raise ConfigError(f"{recording} is not a drive, so it has no map. Give its --poses.")
        return playback

    def _label(self, playback: Playback, output: "Copies | BagOutput", progress: Progress) -> None:
        predictor, options, recording = self.predictor, self.options, playback.recording
        mount = Mount(self.conventions)
        if predictor.knows_mount:
            mount = playback.mount(self.typed, predictor.sensor(self.conventions))
        sweeps = options.sweeps if playback.is_drive else 0
        labeller = DriveLabeller(predictor, mount, sweeps, self.map)
        output.start(playback)
        for step in progress.steps(playback, mount.description, labeller.description):
            with progress.carrying_on(recording.path(step.number), stops=self.to_bag):
                adapted = labeller.take(step)
                # A map needs the scan even if it has a copy.
                result = labeller.predict(step, adapted) if self.map else None
                output.expect(step)
                output.write(step, result := result or labeller.predict(step, adapted))
                progress.say_once(step.cloud.source, result.notes)
                self.done += 1


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"ringvox {command}", description="Label your own scans and drives.")
    add = parser.add_argument
    add("checkpoint", help=f"a file, or one of: {', '.join(MODELS)}")
    add("inputs", nargs="+", type=Path, help="files, folders and bags")
    add("--out", type=Path, required=True, help="a folder for the labelled copies, or a FILE.mcap")
    add("--map", type=Path, help="also gather the drive into this .ply or .pcd of voxels")
    add("--overwrite", action="store_true", help="replace earlier copies, but never an input")
    add("--colour", "--color", action="store_true", help="give the copies the classes' colours")
    add("--grid_format", choices=get_args(GridFormat), help="by default npy")
    add(
        "--sweeps", type=int, help="how many of the latest scans to add; by default, as in training"
    )
    add("--device", help="by default the GPU, if there is one")
    add(TRUST, action="store_true", help="import a network that is not ringvox's")
    add_drive_options(parser, "as a drive shows them, or else the checkpoint's")
    return parser
