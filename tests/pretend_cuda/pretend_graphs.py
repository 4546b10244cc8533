"""CUDA graphs for the pretend device, which repeat the recorded operations on the same tensors.

As on a GPU, a capture changes nothing, a replay runs none of our Python, and numbers are baked in.
A capture refuses a wait, and a replay refuses to read a tensor that has been freed.
"""

import warnings
import weakref
from contextlib import contextmanager, nullcontext
from itertools import cycle

import torch
from pretend_device import DEVICE, OnGpu
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

LIVING = weakref.WeakSet()  # the graphs that have been captured


class PretendGraph:
    captured = 0

    def __init__(self):
        self.calls, self.undo = [], []

    def note(self, function, args, options, wrappers):
        """Prepare to record a call, on plain tensors, of an operation or of a kernel."""
        for each in wrappers:
            if _place(each.values_) not in self.made:
                self.read.setdefault(_place(each.values_), weakref.ref(each))
        schema = getattr(function, "_schema", None)
        declared = zip(schema.arguments, args, strict=False) if schema else ()
        written = [
            value for each, value in declared if each.alias_info and each.alias_info.is_write
        ]
        if "batch_norm" in str(function):  # it does not declare its running statistics
            written = args
        older = (each for each in _tensors(written) if _place(each) not in self.made)
        self.undo += [(each, each.clone()) for each in older]

    def record(self, function, args, options, result):
        given = set(map(_place, _tensors((args, options))))
        self.made.update(set(map(_place, _tensors(result))) - given)
        if not getattr(function, "is_view", False):
            self.calls.append((function, args, options, result))

    def replay(self):
        assert all(each() is not None for each in self.read.values()), "A graph reads freed memory."
        DEVICE.operations["replay"] += 1
        with _disable_current_modes(), torch.inference_mode():
            for function, args, options, result in self.calls:
                again = function(*args, **options)
                if "empty" in str(function):  # as the device does
                    again.zero_()
                for old, new in zip(_tensors(result), _tensors(again), strict=True):
                    if _place(old) != _place(new):
                        old.copy_(new)


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    PretendGraph.captured += 1
    graph.pool, graph.stream = pool, stream
    shared = any(each.stream == stream and each.pool is not pool for each in LIVING)
    assert not shared, "Freeing one pool's graphs would free the other's cuBLAS workspace."
    LIVING.add(graph)
    waits = DEVICE.waits.total()
    DEVICE.graph = graph
    graph.made, graph.read = pool
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        DEVICE.graph = None
    assert DEVICE.waits.total() == waits, f"A capture waited: {+DEVICE.waits}"
    with _disable_current_modes(), torch.inference_mode():
        for tensor, before in reversed(graph.undo):
            tensor.copy_(before)


def as_kernel(function):
    """Make a function of CPU tensors one kernel of the device, such as Triton would launch."""

    def on_device(*args):
        wrappers = [each for each in args if isinstance(each, OnGpu)]
        plain = tree_map_only(OnGpu, lambda each: each.values_, args)
        with _disable_current_modes():
            return tree_map_only(torch.Tensor, OnGpu, DEVICE.run(function, plain, {}, wrappers))

    return on_device


def _tensors(values):
    return [each for each in tree_leaves(values) if torch.is_tensor(each)]


def _place(tensor):
    return tensor.untyped_storage()._cdata


def _watch_waits(mode, since=[]):  # noqa: B006
    if mode == "warn":
        since.append(DEVICE.waits.total())
    elif since and since.pop() != DEVICE.waits.total():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def switch_on():
    cuda = torch.cuda
    cuda.CUDAGraph, cuda.graph = PretendGraph, capture
    cuda.Stream = cycle(range(2)).__next__  # torch too hands out a few in turn
    # A pool has the storages that its graphs made, and a tensor of each other one that they read.
    cuda.graph_pool_handle = lambda: (set(), {})
    cuda.stream = cuda.device = nullcontext
    cuda.synchronize = cuda.get_rng_state = cuda.set_rng_state = lambda *_: None
    cuda.mem_get_info = lambda _: (9, 10)
    cuda.get_sync_debug_mode, cuda.set_sync_debug_mode = int, _watch_waits
