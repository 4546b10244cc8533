"""Times kernel maps, the RAPiD descriptor and scoring against plain forms, and the data loader."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from measure import Bench, Row, times_and_ratios
from ringvox import rapid
from ringvox.datasets.nuscenes.drive import CAMERAS
from ringvox.errors import RingvoxError
from ringvox.metrics import BenchmarkConfusion
from ringvox.sparse import VoxelSet
from ringvox.sparse.kernel_map import pack
from ringvox.structures import NOISE
from ringvox.training.loading import FrameDataset
from ringvox.transforms import Augmentation


def maps(bench: Bench) -> Iterator[Row]:
    """A 3x3x3 kernel map and its list of pairs, against only the 27 binary searches."""
    voxels = bench.voxels()
    steps = torch.tensor(list(product((-1, 0, 1), repeat=3)), device=bench.device)
    wanted = [pack(voxels.frame, voxels.coords + step, voxels.periods) for step in steps]

    def ours() -> Tensor:
        kernel_map = VoxelSet(voxels.keys, voxels.periods).kernel_map((3, 3, 3))
        assert kernel_map.pairs
        return kernel_map.sources

    def searches() -> list[Tensor]:
        return [torch.searchsorted(voxels.keys, each) for each in wanted]

    rows = torch.stack(searches()).clamp(max=len(voxels) - 1)
    if not torch.equal(ours(), rows.where(voxels.keys[rows] == torch.stack(wanted), -1)):
        raise RingvoxError("The kernel map disagrees with the searches.")
    seconds = bench.median_seconds({"ringvox": ours, "27 searchsorted": searches})
    yield {"voxels": f"{len(voxels):,}"} | times_and_ratios(seconds)


def descriptor(bench: Bench) -> Iterator[Row]:
    """The whole ring descriptor, against only its search by a k-d tree for each ring."""
    scan = bench.scan()
    xyz = scan.xyz.double().cpu().numpy()
    ring = scan.ring.cpu().numpy()
    rings = [xyz[ring == number] for number in np.unique(ring)]  # KITTI stores them in order

    def trees() -> list[np.ndarray]:
        return [cKDTree(points).query(points, 11)[0][:, 1:] for points in rings]

    expected = torch.from_numpy(np.concatenate(trees())).clamp(max=2)
    geometry = rapid(scan.xyz, scan.reflectivity * 0, scan.ring, k=10).cpu()
    if not (geometry - expected).abs().max() < 1e-6:
        raise RingvoxError("The descriptor disagrees with the trees.")
    runners = {"ringvox": lambda: rapid(scan.xyz, scan.reflectivity, scan.ring), "cKDTree": trees}
    yield {"points": f"{len(scan):,}"} | times_and_ratios(bench.median_seconds(runners))


def scoring(bench: Bench) -> Iterator[Row]:
    """Scoring one occupancy frame with its range bands, against a bincount of the dense grid."""
    reader = bench.reader("openoccupancy")
    predicted, truth = (
        reader.truth(name).map(lambda x: x.to(bench.device)) for name in reader.frame_ids[-2:]
    )
    predicted.labels[predicted.labels == NOISE] = (
        1  # the previous frame's labels act as a prediction
    )
    confusion = BenchmarkConfusion(reader.label_space).to(bench.device)
    dense_predicted, dense_truth = predicted.dense().flatten(), truth.dense().flatten()
    classes = len(confusion.confmat)

    def dense() -> Tensor:
        pairs = dense_truth.int() * classes + dense_predicted
        return torch.bincount(pairs, minlength=classes**2)[: classes**2].view(classes, classes)

    confusion.update(predicted, truth)
    if not torch.equal(confusion.confmat, dense()):
        raise RingvoxError("The confusion matrix disagrees with the dense count.")
    seconds = bench.median_seconds(
        {"ringvox": lambda: confusion.update(predicted, truth), "bincount": dense}
    )
    yield {"occupied voxels": f"{len(truth.labels):,}"} | times_and_ratios(seconds)


def loader(bench: Bench) -> Iterator[Row]:
    """A training frame of `occ/openoccupancy-fusion`, read and augmented as by one worker."""
    reader = bench.reader("openoccupancy", cameras=CAMERAS)
    frames = FrameDataset(reader, labelled=True, augment=Augmentation())
    warm_up = frames[len(reader) - 1, 0]
    if isinstance(warm_up, RingvoxError):  # a `FrameDataset` returns its errors
        raise warm_up
    yield times_and_ratios(bench.median_seconds({"a frame": lambda: frames[len(reader) - 1, 0]}))
