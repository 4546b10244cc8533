"""The exact k-nearest-neighbour search within regions of a scan, such as its laser rings.

A CPU searches with `kd_tree.py`. A GPU searches with `torch_search.py`, which calls the Triton
kernel of `sparse/backends/triton_backend/neighbours.py` where Triton is in use.
"""

from torch import Tensor

from ringvox.devices import on_host
from ringvox.neighbours.kd_tree import nearest_on_cpu
from ringvox.neighbours.torch_search import nearest_on_gpu


def nearest_neighbours(
    xyz: Tensor, reflectivity: Tensor, region: Tensor, frame: Tensor, k: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    """Find each point's k nearest other points that are in the same region of the same scan.

    Of two neighbours at the same distance, the one with the closer reflectivity comes first.

    Args:
        xyz: (N, 3) contiguous float64 positions in metres, with N above 0.
        reflectivity: (N,) float64 in [0, 1].
        region: (N,) each point's region.
        frame: (N,) the index of each point's scan in the batch, in ascending order.
        k: The number of neighbours.
        max_distance: Only points nearer than this many metres count. It may be infinite.

    Returns:
        The squared distances to the neighbours, and the squared differences in reflectivity. Both
        are (N, k) float32, nearest first. The distance of a missing neighbour is infinite.
    """
    search = nearest_on_cpu if on_host(xyz) else nearest_on_gpu
    return search(xyz, reflectivity, region, frame, k, max_distance)
