"""Kernel maps, the RAPiD descriptor and scoring, each beside the plain way; and the loader."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from measure import Bench, Row, beside
from ringvox import rapid
from ringvox.datasets.nuscenes.index import CAMERAS
from ringvox.errors import RingvoxError
from ringvox.metrics import BenchmarkConfusion
from ringvox.sparse import keys
from ringvox.structures import NOISE
from ringvox.training.loading import Frames
from ringvox.transforms import Augmentation


def maps(bench: Bench) -> Iterator[Row]:
    """A 3x3x3 kernel map, with its list of pairs, beside the 27 searches alone."""
    voxels = bench.voxels()
    steps = torch.tensor(list(product((-1, 0, 1), repeat=3)), device=bench.device)
    wanted = [keys.pack(voxels.frame, voxels.coords + step, voxels.periods) for step in steps]

    def ours() -> Tensor:
        kernel_map = voxels._build_map((3, 3, 3), (1, 1, 1))
        assert kernel_map.pairs
        return kernel_map.sources

    def searches() -> list[Tensor]:
        return [torch.searchsorted(voxels.keys, each) for each in wanted]

    rows = torch.stack(searches()).clamp(max=len(voxels) - 1)
    if not torch.equal(ours(), rows.where(voxels.keys[rows] == torch.stack(wanted), -1)):
        raise RingvoxError("The kernel map disagrees with the searches.")
    seconds = bench.race({"ringvox": ours, "27 searchsorted": searches})
    yield {"voxels": f"{len(voxels):,}"} | beside(seconds)


def descriptor(bench: Bench) -> Iterator[Row]:
    """The whole ring descriptor, beside only the search by a k-d tree for each ring."""
    scan = bench.scan()
    xyz, ring = scan.xyz.double().cpu().numpy(), scan.ring.cpu().numpy()
    rings = [xyz[ring == number] for number in np.unique(ring)]  # KITTI's come in order

    def trees() -> list[np.ndarray]:
        return [cKDTree(points).query(points, 11)[0][:, 1:] for points in rings]

    expected = torch.from_numpy(np.concatenate(trees())).clamp(max=2)
    geometry = rapid(scan.xyz, scan.reflectivity * 0, scan.ring, k=10).cpu()
    if not (geometry - expected).abs().max() < 1e-6:
        raise RingvoxError("The descriptor disagrees with the trees.")
    runners = {"ringvox": lambda: rapid(scan.xyz, scan.reflectivity, scan.ring), "cKDTree": trees}
    yield {"points": f"{len(scan):,}"} | beside(bench.race(runners))


def scoring(bench: Bench) -> Iterator[Row]:
    """One occupancy frame, range bands included, beside a count of the dense grid."""
    reader = bench.reader("openoccupancy")
    guess, truth = (
        reader.truth(name).map(lambda x: x.to(bench.device)) for name in reader.frame_ids[-2:]
    )
    guess.labels[guess.labels == NOISE] = 1  # the frame before stands for a prediction
    confusion = BenchmarkConfusion(reader.label_space).to(bench.device)
    dense_guess, dense_truth = guess.dense().flatten(), truth.dense().flatten()

    def dense() -> Tensor:
        pairs = dense_truth.int() * 17 + dense_guess
        return torch.bincount(pairs, minlength=17 * 17)[: 17 * 17].view(17, 17)

    confusion.update(guess, truth)
    if not torch.equal(confusion.confmat, dense()):
        raise RingvoxError("The confusion matrix disagrees with the dense count.")
    seconds = bench.race({"ringvox": lambda: confusion.update(guess, truth), "bincount": dense})
    yield {"occupied voxels": f"{len(truth.labels):,}"} | beside(seconds)


def loader(bench: Bench) -> Iterator[Row]:
    """A training frame of `occ/openoccupancy-fusion`, read and augmented as by one worker."""
    reader = bench.reader("openoccupancy", cameras=CAMERAS)
    frames = Frames(reader, labelled=True, augment=Augmentation())
    frames[len(reader) - 1, 0]
    yield beside(bench.race({"a frame": lambda: frames[len(reader) - 1, 0]}))
