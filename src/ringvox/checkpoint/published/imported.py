"""What an importer gives."""

from dataclasses import dataclass

from torch import Tensor

from ringvox.datasets import Reader
from ringvox.options import Config


@dataclass(frozen=True)
class Imported:
    kind: str  # such as "OpenPCSeg's MinkUNet"
    benchmark: type[Reader]  # whose classes and sensor it is taken to have
    options: Config  # of a plain `RapidSeg`
    weights: dict[str, Tensor]  # of its segmenter


def widths_at(weights: dict[str, Tensor], name: str, axis: int = 0) -> list[int]:
    """The length along `axis` of each of the weights `name` with 0, 1, ... in its braces."""
    widths: list[int] = []
    while (weight := weights.get(name.format(len(widths)))) is not None:
        widths.append(weight.shape[axis])
    return widths


def from_spconv(kernel: Tensor) -> Tensor:
    """(out, k, k, k, in) to (taps, in, out)."""
    return kernel.flatten(1, 3).permute(1, 2, 0)
