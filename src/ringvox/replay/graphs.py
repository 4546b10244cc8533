"""Captures a network's tensor phase as CUDA graphs, and replays them under autograd."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ringvox.replay.buckets import Bucket
from ringvox.sparse import IndexedBatch

Phase = Callable[[IndexedBatch], dict[str, Tensor]]
"""A network's tensor phase: a prediction's outputs or a step's loss terms, by name."""

_ONE_AT_A_TIME = threading.RLock()  # torch allows one capture in a process
_WAIT_WARNING = "called a synchronizing CUDA operation"
_STREAMS = 32  # that torch hands out in turn
_RECORDERS = WeakSet["Recorder"]()


class Recorder:
    """The stream, memory pool and gradient buffers that one network's graphs share.

    With gradients enabled it records both passes of a training step, and otherwise a prediction.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        trained = network.named_parameters() if torch.is_grad_enabled() else ()
        self.weights = {name: weight for name, weight in trained if weight.requires_grad}
        self.gradients = [torch.empty_like(weight) for weight in self.weights.values()]
        self.pool = torch.cuda.graph_pool_handle()
        with _ONE_AT_A_TIME:
            self.stream = _unused_stream()
            _RECORDERS.add(self)

    def forward(
        self, phase: Phase, indexed: IndexedBatch, jitter: float = 0
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Run a phase on aliases of the weights, and return its outputs and the aliases.

        The weights' own autograd nodes belong to another stream, which a capture may not touch.
        With `jitter`, each is first changed by up to that fraction, with no random draw.
        """
        aliases = {}
        for name, weight in self.weights.items():
            alias = weight.detach()
            if jitter:
                alias = alias * (1 + jitter * (alias * 1e6).sin())
            aliases[f"network.{name}"] = alias.requires_grad_()
        # A cached cast would be made once, and not in each replay.
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with torch.autocast("cuda", dtype, enabled, cache_enabled=False):
            outputs = torch.func.functional_call(_Holder(self.network), aliases, (phase, indexed))
        return outputs, list(aliases.values())

    def eager(self, phase: Phase, indexed: IndexedBatch, jitter: float = 0) -> list[Tensor]:
        """Run a phase without a graph. Return its outputs, and then any gradients of their sum."""
        outputs, aliases = self.forward(phase, indexed, jitter)
        terms = list(outputs.values())
        gradients = _gradients(terms, aliases, None) if aliases else ()
        return [each.detach() for each in (*terms, *gradients) if each is not None]

    def rehearse(self, phase: Phase, indexed: IndexedBatch, bucket: Bucket) -> None:
        """Do what `eager` does, padded and on the capture's stream. Raise if the host waits.

        The first run compiles the kernels and fills the caches. A wait would spoil a capture, and
        torch does not recover well from that.
        """
        tensors = indexed.padded(bucket)
        with _ONE_AT_A_TIME:  # since waiting for the device would spoil another thread's capture
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(self.stream):
                    self.eager(phase, indexed.holding(tensors))
                    with _refusing_waits():
                        self.eager(phase, indexed.holding(tensors))
            finally:
                torch.cuda.synchronize()

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Capture the block's work. A loader's thread may go on pinning memory meanwhile."""
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with (
            _ONE_AT_A_TIME,
            # The random generator's own tensors are made here, and training changes them in place.
            torch.inference_mode(False),
            torch.cuda.stream(self.stream),  # a capture that fails does not leave it by itself
            torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
        ):
            yield


class Graph:
    """A tensor phase, captured for the batches of one bucket.

    Graphs share their working memory, so a training step's backward pass must be replayed once,
    before any other graph of its recorder.
    """

    def __init__(
        self, recorder: Recorder, phase: Phase, indexed: IndexedBatch, bucket: Bucket
    ) -> None:
        self.recorder = recorder  # whose stream stays taken for as long as this graph lives
        self.bucket = bucket
        self.weights = list(recorder.weights.values())
        self.inputs = indexed.padded(bucket)
        self.forward_graph = torch.cuda.CUDAGraph()
        with recorder.capturing(self.forward_graph):
            outputs, aliases = recorder.forward(phase, indexed.holding(self.inputs))
        self.names = list(outputs)
        self.outputs = [each.detach() for each in outputs.values()]
        if not aliases:
            return

        self.upstream = [torch.ones_like(each) for each in self.outputs]
        self.backward_graph = torch.cuda.CUDAGraph()
        with recorder.capturing(self.backward_graph):
            gradients = _gradients(list(outputs.values()), aliases, self.upstream)
            used = [number for number, each in enumerate(gradients) if each is not None]
            self.gradients = [recorder.gradients[number] for number in used]
            torch._foreach_copy_(self.gradients, [gradients[number] for number in used])
        self.weights = [self.weights[number] for number in used]

    def __call__(self, indexed: IndexedBatch) -> dict[str, Tensor]:
        """Replay the phase on a batch that fits the bucket. The results are the caller's own."""
        padded = indexed.padded(self.bucket)
        torch._foreach_copy_(list(self.inputs.values()), [padded[name] for name in self.inputs])
        outputs = _Replayed.apply(self, *self.weights) if self.weights else self.forward()
        return dict(zip(self.names, outputs, strict=True))

    def trial(self, indexed: IndexedBatch) -> list[Tensor]:
        """Replay the graphs outside autograd, and return what `Recorder.eager` does."""
        with torch.no_grad():
            outputs = list(self(indexed).values())
        return [*outputs, *self.backward(self.upstream)] if self.weights else outputs

    def forward(self) -> tuple[Tensor, ...]:
        self.forward_graph.replay()
        return tuple(each.clone() for each in self.outputs)

    def backward(self, upstream: Sequence[Tensor]) -> Sequence[Tensor]:
        torch._foreach_copy_(self.upstream, list(upstream))
        self.backward_graph.replay()
        return torch._foreach_mul(self.gradients, 1)  # copies, which autograd may keep and add to


class _Replayed(torch.autograd.Function):
    """A graph's two passes as one autograd node, from the weights to the loss terms."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        return graph.forward()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None
        if graph is None:
            raise RuntimeError("A replayed step has one backward pass. Set RINGVOX_CUDA_GRAPHS=0.")
        return None, *graph.backward(upstream)


class _Holder(nn.Module):
    """Makes any method of a network a module's `forward`, which `functional_call` needs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, phase: Phase, indexed: IndexedBatch) -> dict[str, Tensor]:
        return phase(indexed)


def _unused_stream() -> torch.cuda.Stream:
    """Return a stream on which no living graph was captured.

    Freeing a graph frees its stream's cuBLAS workspace, which that stream's other graphs use.
    """
    taken = [each.stream for each in _RECORDERS]
    for _ in range(_STREAMS):
        if (stream := torch.cuda.Stream()) not in taken:
            return stream
    raise RuntimeError("other networks' graphs have all the streams")


def _gradients(
    outputs: list[Tensor], weights: list[Tensor], upstream: list[Tensor] | None
) -> Sequence[Any]:
    with torch.autocast("cuda", enabled=False):
        return torch.autograd.grad(outputs, weights, upstream, allow_unused=True)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise after the block if this thread has waited for the GPU in it.

    torch's mode that raises at once would do so in every thread of the process.
    """
    thread = threading.get_ident()
    places = []

    def note(message: object, _: object, file: str, line: int, *__: object) -> None:
        if threading.get_ident() == thread and _WAIT_WARNING in str(message):
            places.append(f"{file}:{line}")

    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    if places:
        raise RuntimeError(f"{places[0]} waits for the GPU")
