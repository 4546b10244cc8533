"""Other toolboxes' trained networks, as ringvox checkpoints."""

import re
from dataclasses import replace
from importlib.metadata import version
from io import BytesIO
from pathlib import Path

import torch

from ringvox.checkpoint.published import litept, minkunet
from ringvox.checkpoint.published.imported import Imported
from ringvox.checkpoint.published.stated import stated_classes, stated_voxel_size
from ringvox.checkpoint.published.tensors import Foreign, read_foreign
from ringvox.checkpoint.spec import ModelSpec
from ringvox.checkpoint.upgrade import FORMAT
from ringvox.errors import ConfigError, DataError
from ringvox.io.files import write_file
from ringvox.options import plain

_VOXEL_SIZE = 0.05  # of every published one


def import_checkpoint(
    path: Path,
    out: Path,
    voxel_size: float | None = None,
    kind: str = "",
    benchmark_classes: bool = False,
) -> list[str]:
    """Returns what it is, and what was assumed.

    A published model has a known `kind`, which it must be of, and its benchmark's classes.
    """
    foreign = read_foreign(path)
    imported = _converted(foreign)
    if kind not in imported.kind:
        raise DataError(f"{path} is {imported.kind}, and not {kind}.")
    stated = stated_voxel_size(foreign) if voxel_size is None else None
    size = next(each for each in (voxel_size, stated, _VOXEL_SIZE) if each is not None)
    usual, sensor = imported.benchmark.label_space, imported.benchmark.sensor
    biases = (w for name, w in imported.weights.items() if re.fullmatch(r"head.*bias", name))
    outputs = sum(bias.numel() for bias in biases)
    space = usual if kind or benchmark_classes else stated_classes(foreign, outputs, usual)
    if outputs != space.num_classes:
        raise DataError(
            f"{path} has {outputs} classes, and not the {space.num_classes} of {space.benchmark}. "
            "Save it with their names, as meta['dataset_meta']['classes']."
        )
    options = {"variant": "unet", "voxel_size": size} | imported.options
    spec = ModelSpec(
        network={"class_path": "ringvox.models.RapidSeg", "init_args": options},
        label_spaces={"seg": space},
        sensor=sensor,
    ).with_every_option()
    network = spec.build()
    segmenter = network.get_submodule("ring_segmenter")
    # A norm's count of batches changes no output, and some files leave it out.
    counts = {n: w for n, w in segmenter.state_dict().items() if n.endswith("num_batches_tracked")}
    imported = replace(imported, weights=counts | imported.weights)
    _require_fit(foreign, imported, segmenter)
    segmenter.load_state_dict(imported.weights)

    ours = {
        "format": FORMAT,
        "version": version("ringvox"),
        "model": plain(spec),
        "imported": imported.kind,
    }
    task = {"class_path": "ringvox.training.SegmentationTask", "init_args": {}}
    contents = {
        "ringvox": ours | {"config": {"model": task}},
        "state_dict": network.state_dict(prefix="network."),
        "pytorch-lightning_version": version("lightning"),
        "global_step": 0,
        "epoch": 0,
    }
    torch.save(contents, content := BytesIO())
    write_file(out, content.getvalue())
    origin = "as given" if voxel_size else "from its config" if stated else "as the published ones"
    classes = f"the {outputs} classes of {usual.benchmark}"
    if space is not usual:
        classes = f"its own {outputs} classes: {', '.join(space.names[1:])}"
        if outputs == usual.num_classes:
            classes += f" (if those are {usual.benchmark}'s, import it with --benchmark_classes)"
    count = sum(weight.numel() for weight in network.parameters())
    return [
        f"{path} is {imported.kind}, with {count / 1e6:.1f} M parameters. All of its "
        f"{len(foreign.tensors):,} tensors are used.",
        f"It has {classes}; and voxels of {size:g} m, {origin}.",
        f"Assumed: {usual.benchmark}'s sensor, and each voxel's first point as its input, in "
        "metres and with reflectivity on 0-1.",
    ]


def _converted(foreign: Foreign) -> Imported:
    try:
        imported = minkunet.convert(foreign) or litept.convert(foreign)
    except (LookupError, RuntimeError, TypeError):
        raise DataError(
            f"{foreign.path} lacks some of its network's tensors, or has them in other shapes. "
            "Give a checkpoint of the whole, plain network."
        ) from None
    if any(name.startswith("network.") for name in foreign.tensors):
        raise ConfigError(f"{foreign.path} is a ringvox checkpoint. Use it as it is.")
    if imported is None:
        raise DataError(
            f"{foreign.path} is not a network that ringvox knows. Give a MinkUNet of mmdetection3d "
            "or OpenPCSeg, or LitePT."
        )
    return imported


def _require_fit(foreign: Foreign, imported: Imported, segmenter: torch.nn.Module) -> None:
    both = segmenter.state_dict(), imported.weights
    ours, theirs = ({name: tuple(w.shape) for name, w in each.items()} for each in both)
    if different := sorted(name for name, _ in ours.items() ^ theirs.items()):
        name = different[0]
        raise DataError(
            f"{foreign.path} is like {imported.kind}, but its {name} is "
            f"{theirs.get(name, 'missing')} where that has {ours.get(name, 'none')}. "
            "Give a checkpoint of the plain network."
        )
