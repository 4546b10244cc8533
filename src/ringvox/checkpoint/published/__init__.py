"""Importing other toolboxes' trained networks as ringvox checkpoints."""

import re
from importlib.metadata import version
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor

from ringvox.checkpoint.published.foreign import (
    ForeignCheckpoint,
    read_foreign,
    stated_classes,
    stated_voxel_size,
)
from ringvox.checkpoint.published.networks import Converted, convert_litept, convert_minkunet
from ringvox.checkpoint.spec import ModelSpec
from ringvox.checkpoint.upgrade import FORMAT
from ringvox.errors import ConfigError, DataError
from ringvox.io.files import write_file
from ringvox.options import plain
from ringvox.structures import LabelSpace

_USUAL_VOXEL_SIZE = 0.05  # metres; every published model has this


def import_checkpoint(
    path: str | Path,
    out: str | Path,
    voxel_size: float | None = None,
    benchmark_classes: bool = False,
    *,
    kind: str = "",
) -> list[str]:
    """Convert a MinkUNet of mmdetection3d or OpenPCSeg, or a LitePT, to a ringvox checkpoint.

    Args:
        path: The toolbox's checkpoint. No code that is pickled in it is run.
        out: The checkpoint to write, which must not exist yet.
        voxel_size: The side of a voxel in metres. The default is the file's own, or else 0.05.
        benchmark_classes: Take the classes to be the benchmark's, whatever the file calls them.
        kind: If given, the network that the file must hold: `MinkUNet` or `LitePT`.

    Returns:
        Lines for the user, which say what was read and what was assumed.
    """
    path, out = Path(path).expanduser(), Path(out).expanduser()
    if out.exists():
        raise ConfigError(f"{out} already exists. Delete it, or give another --out.")
    foreign = read_foreign(path)
    converted = _convert(foreign)
    if kind not in converted.kind:
        raise DataError(f"{path} is {converted.kind}, and not {kind}.")
    size, size_source = _choose_voxel_size(foreign, voxel_size)
    label_space = _choose_classes(foreign, converted, benchmark_classes)

    options = {"variant": "unet", "voxel_size": size} | converted.options
    spec = ModelSpec(
        network={"class_path": "ringvox.models.RapidSeg", "init_args": options},
        label_spaces={"seg": label_space},
        sensor=converted.benchmark.sensor,
    ).with_every_option()
    network = spec.build()
    _load_weights(network.get_submodule("ring_segmenter"), converted, path)
    _write_checkpoint(out, spec, network.state_dict(prefix="network."), converted.kind)

    usual = converted.benchmark.label_space
    count = sum(weight.numel() for weight in network.parameters())
    return [
        f"{path} is {converted.kind}, with {count / 1e6:.1f} M parameters. All of its "
        f"{len(foreign.tensors):,} tensors are used.",
        f"It has {_describe_classes(label_space, usual)}; and voxels of {size:g} m, {size_source}.",
        f"Assumed: {usual.benchmark}'s sensor, and each voxel's first point as its input, in "
        "metres and with reflectivity on 0-1.",
    ]


def _convert(foreign: ForeignCheckpoint) -> Converted:
    """Recognise the network by its tensors' names, and convert it. Raise if it is unknown."""
    try:
        converted = convert_minkunet(foreign) or convert_litept(foreign)
    except (LookupError, RuntimeError, TypeError):
        raise DataError(
            f"{foreign.path} lacks some of its network's tensors, or has them in other shapes. "
            "Give a checkpoint of the whole, plain network."
        ) from None
    if any(name.startswith("network.") for name in foreign.tensors):
        raise ConfigError(f"{foreign.path} is a ringvox checkpoint. Use it as it is.")
    if converted is None:
        raise DataError(
            f"{foreign.path} is not a network that ringvox knows. Give a MinkUNet of mmdetection3d "
            "or OpenPCSeg, or LitePT."
        )
    return converted


def _choose_voxel_size(foreign: ForeignCheckpoint, given: float | None) -> tuple[float, str]:
    """Return the voxel size in metres, and a phrase that says where it came from."""
    if given is not None:
        return given, "as given"
    stated = stated_voxel_size(foreign)
    if stated is not None:
        return stated, "from its config"
    return _USUAL_VOXEL_SIZE, "as the published ones"


def _choose_classes(
    foreign: ForeignCheckpoint, converted: Converted, benchmark_classes: bool
) -> LabelSpace:
    """Return the benchmark's classes or the file's own. Raise unless there is one per output."""
    biases = (w for name, w in converted.weights.items() if re.fullmatch(r"head.*bias", name))
    outputs = sum(bias.numel() for bias in biases)
    space = converted.benchmark.label_space
    if not benchmark_classes:
        space = stated_classes(foreign, outputs, space)
    if outputs != space.num_classes:
        raise DataError(
            f"{foreign.path} has {outputs} classes, and not the {space.num_classes} of "
            f"{space.benchmark}. Save it with their names, as meta['dataset_meta']['classes']."
        )
    return space


def _describe_classes(space: LabelSpace, usual: LabelSpace) -> str:
    if space is usual:
        return f"the {space.num_classes} classes of {usual.benchmark}"
    text = f"its own {space.num_classes} classes: {', '.join(space.names[1:])}"
    if space.num_classes == usual.num_classes:
        text += f" (if those are {usual.benchmark}'s, import it with --benchmark_classes)"
    return text


def _load_weights(segmenter: torch.nn.Module, converted: Converted, path: Path) -> None:
    """Load the converted weights, or raise an error that names the first one that does not fit."""
    state = segmenter.state_dict()
    # A norm's count of batches changes no output, and some files leave it out.
    weights = {name: w for name, w in state.items() if name.endswith("num_batches_tracked")}
    weights |= converted.weights
    ours = {name: tuple(weight.shape) for name, weight in state.items()}
    theirs = {name: tuple(weight.shape) for name, weight in weights.items()}
    if different := ours.items() ^ theirs.items():
        name, _ = min(different)
        raise DataError(
            f"{path} is like {converted.kind}, but its {name} is "
            f"{theirs.get(name, 'missing')} where that has {ours.get(name, 'none')}. "
            "Give a checkpoint of the plain network."
        )
    segmenter.load_state_dict(weights)


def _write_checkpoint(out: Path, spec: ModelSpec, state: dict[str, Tensor], kind: str) -> None:
    """Write a checkpoint that both ringvox and Lightning's `load_from_checkpoint` can open."""
    task = {"class_path": "ringvox.training.SegmentationTask", "init_args": {}}
    contents = {
        "ringvox": {
            "format": FORMAT,
            "version": version("ringvox"),
            "model": plain(spec),
            "imported": kind,
            "config": {"model": task},
        },
        "state_dict": state,
        "pytorch-lightning_version": version("lightning"),
        "global_step": 0,
        "epoch": 0,
    }
    content = BytesIO()
    torch.save(contents, content)
    write_file(out, content.getvalue())
