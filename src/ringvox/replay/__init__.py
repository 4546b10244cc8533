"""Replays a network's tensor phase as a CUDA graph, so that the GPU does not wait for Python.

A graph is used only once it has agreed with the plain path on the user's own GPU. Otherwise the
run says why, and goes on without it.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ringvox.devices import KEPT
from ringvox.errors import ConfigError
from ringvox.replay.buckets import Bucket, choose_bucket
from ringvox.replay.graphs import Graph, Phase, Recorder
from ringvox.replay.watch import NetworkWatch
from ringvox.sparse import IndexedBatch
from ringvox.sparse.backends import CAST_WEIGHTS
from ringvox.sparse.choice import print_on_rank_zero, uses_triton

SWITCH = "RINGVOX_CUDA_GRAPHS"
ACTIVE: ContextVar["Replay | None"] = ContextVar("replay", default=None)

_PLAIN_CALLS = 3  # before the first capture, which a scan or two would not repay
_MOST_GRAPHS = 32
_GROWTH = 1.15  # of the largest bucket, whenever a batch outgrows it
_MOST_POINTS = 1_000_000  # a larger batch keeps a GPU busy as it is, and padding would slow it
_TOLERANCE = 0.05  # the relative error of an output


class Replay:
    """Runs one network's tensor phase from CUDA graphs, within `with replay.active():`.

    It starts again whenever the network's mode, settings or weights' places change.
    """

    def __init__(self, network: nn.Module) -> None:
        _is_switched_on()  # which refuses a wrong value before any work is done
        self.network = network
        self._lock = threading.RLock()
        self._sessions: dict[bool, _Session] = {}  # by whether they train
        self._refused: set[str] = set()  # `training`, `prediction`, or both
        self._announced: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.network,)  # a copy of a network captures its own graphs

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the network replay within the block. One thread enters it at a time."""
        with self._lock, _holding(ACTIVE, self):
            yield

    def release(self, training: bool = True) -> None:
        """Free the graphs with their memory and cast weights; a step's only with `training`."""
        self._sessions.pop(False, None)
        if training:
            self._sessions.pop(True, None)

    def run(self, phase: Phase, indexed: IndexedBatch) -> dict[str, Tensor]:
        """Return `phase(indexed)`, from a graph if one can be used."""
        is_usual = torch.is_grad_enabled() == self.network.training
        if not (indexed.voxel.is_cuda and is_usual and _is_switched_on()):
            return phase(indexed)
        session = self._session(indexed.voxel.device)
        with session.caches(), torch.cuda.device(indexed.voxel.device):
            graph = self._graph(session, phase, indexed)
            return phase(indexed) if graph is None else graph(indexed)

    def _session(self, device: torch.device) -> "_Session":
        trains = self.network.training
        if trains not in self._sessions or not self._sessions[trains].is_current():
            self._sessions.pop(trains, None)
            if self._sessions:  # a step's graphs outlast a validation, if the GPU has room for both
                free, total = torch.cuda.mem_get_info(device)
                self.release(training=free < total / 2 or _has_several_ranks())
            self._sessions[trains] = _Session(self.network)
        return self._sessions[trains]

    def _graph(self, session: "_Session", phase: Phase, indexed: IndexedBatch) -> Graph | None:
        """Find or capture the graph for a batch. None means the plain path."""
        work = "training" if session.trains else "prediction"
        if work in self._refused:
            return None
        kind = _kind_of(indexed)
        session.calls[kind] += 1
        sizes = session.largest(indexed.sizes, indexed.voxel)
        if min(sizes) < 2:
            return None
        if session.calls[kind] <= _PLAIN_CALLS or (sizes[0] > _MOST_POINTS and not session.trains):
            session.forget_graphs()  # the plain path cannot use their memory
            return None

        obstacle = session.obstacle(sizes, indexed.voxel)
        if obstacle is None:
            try:
                graph = session.graph(kind, sizes, phase, indexed)
            except _Disagreement:
                obstacle = "they disagree with the plain path"
            except Exception as error:  # a capture can raise anything
                obstacle = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
        if obstacle is not None:
            print_on_rank_zero(f"CUDA graphs: off for {work} ({obstacle}).")
            self._refused.add(work)
            session.forget_graphs()
            return None
        if graph is not None and work not in self._announced:
            print_on_rank_zero(f"CUDA graphs: on for {work} (they agree with the plain path).")
            self._announced.add(work)
        return graph


class _Disagreement(Exception):
    """Raised when a graph's results are not those of the plain path."""


class _Session:
    """The graphs and cached tensors of a network, for as long as it stays as it is."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.trains = torch.is_grad_enabled()
        self.calls = Counter[Any]()
        self._watch = NetworkWatch(network)
        self._foreign_part = self._watch.foreign_part()
        self._state = self._current_state()
        self._kept: dict[Any, Any] = {}
        self._casts: dict[Any, Any] | None = None
        # A user's module or hook may compute a new weight for each call.
        if not (self.trains or self._foreign_part or self._watch.has_hooks()):
            self._casts = {}
        self._checked: set[Any] = set()  # the kinds of batch whose graphs have agreed
        self._graphs: dict[tuple[Any, Bucket], Graph] = {}
        self._recorder: Recorder | None = None

    def is_current(self) -> bool:
        return self._state == self._current_state()

    @contextmanager
    def caches(self) -> Iterator[None]:
        """Keep the constants that graphs read, and outside training cast each weight once."""
        with _holding(KEPT, self._kept), _holding(CAST_WEIGHTS, self._casts):
            yield

    def largest(self, values: Sequence[int], like: Tensor) -> Sequence[int]:
        """Return the ranks' largest values. Their norms all-reduce, so they capture in step."""
        if not (self.trains and _has_several_ranks()):
            return values
        largest = torch.tensor(values).to(like.device)
        distributed.all_reduce(largest, distributed.ReduceOp.MAX)
        return largest.tolist()

    def obstacle(self, sizes: Sequence[int], like: Tensor) -> str | None:
        """Say why this network cannot be replayed, or return None."""
        if self._foreign_part:
            return f"{self._foreign_part} is not ringvox's own"
        if self._watch.has_hooks():
            return "a module has a hook"
        if not uses_triton(like.new_empty(1)):
            return "they need the triton back end"
        if torch.are_deterministic_algorithms_enabled():
            return "the run is deterministic"
        if sizes[0] > _MOST_POINTS:
            return f"a batch of {sizes[0]:,} points keeps the GPU busy without them"
        return None

    def graph(
        self, kind: Any, sizes: Sequence[int], phase: Phase, indexed: IndexedBatch
    ) -> Graph | None:
        """Return a graph that holds `sizes`; None if this batch cannot vouch for a first one."""
        known = [bucket for each, bucket in self._graphs if each == kind]
        is_full = len(self._graphs) >= _MOST_GRAPHS
        bucket = choose_bucket(sizes, known, may_add=not is_full)
        if (kind, bucket) in self._graphs:
            return self._graphs[kind, bucket]
        # A pool's blocks serve smaller tensors but not larger ones, so the largest graph is first.
        if is_full or all(sum(bucket) > sum(other) for _, other in self._graphs):
            if self._graphs:
                bucket = choose_bucket([int(_GROWTH * size) for size in sizes], known=())
            self.forget_graphs()
        recorder = self._recorder = self._recorder or Recorder(self.network)
        if kind in self._checked:
            graph = Graph(recorder, phase, indexed, bucket)
        elif (checked := self._checked_graph(recorder, phase, indexed, bucket)) is not None:
            graph = checked
            self._checked.add(kind)
        else:
            return None
        self._graphs[kind, bucket] = graph
        return graph

    def forget_graphs(self) -> None:
        self._graphs.clear()
        self._recorder = None

    def _checked_graph(
        self, recorder: Recorder, phase: Phase, indexed: IndexedBatch, bucket: Bucket
    ) -> Graph | None:
        """Capture a graph, and compare it with the plain path; None if that one says nothing."""
        with self._leaving_no_trace(indexed):
            expected = recorder.eager(phase, indexed)
        # A batch without a label has no gradient, and half precision may overflow.
        total = torch.stack([each.float().norm() for each in expected]).sum()
        says_nothing = not total.isfinite() or (self.trains and not total)
        if self.largest([says_nothing], indexed.voxel)[0]:
            return None
        jittered = expected
        if self.trains:
            with self._leaving_no_trace(indexed):
                jittered = recorder.eager(phase, indexed, _rounding_error())
        with self._leaving_no_trace(indexed):
            recorder.rehearse(phase, indexed, bucket)
            graph = Graph(recorder, phase, indexed, bucket)
        with self._leaving_no_trace(indexed):
            agrees = _agree(graph.trial(indexed), expected, jittered, outputs=len(graph.names))
        if self.largest([not agrees], indexed.voxel)[0]:
            raise _Disagreement
        return graph

    @contextmanager
    def _leaving_no_trace(self, indexed: IndexedBatch) -> Iterator[None]:
        """Undo a training pass's random draws and its updates of the norms' statistics."""
        with ExitStack() as stack:
            if self.trains:
                stack.enter_context(torch.random.fork_rng([indexed.voxel.device]))
                for buffer in self.network.buffers():
                    stack.callback(buffer.copy_, buffer.clone())
            yield

    def _current_state(self) -> list[Any]:
        return [
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            self._watch.state(with_values=not self.trains),
        ]


def _kind_of(indexed: IndexedBatch) -> tuple[Any, ...]:
    """Return what batches must share to use one graph, besides a bucket."""
    batch = indexed.batch
    columns = (column is None for column in vars(batch.points).values())
    # Each thread has its own cuBLAS handle, which must be made before a capture.
    return len(batch), batch.occupancy is None, *columns, threading.get_ident()


def _agree(
    replayed: Sequence[Tensor], plain: Sequence[Tensor], jittered: Sequence[Tensor], outputs: int
) -> bool:
    """Compare a replay with the plain path. Each list has `outputs` outputs, and then gradients.

    In half precision, another order of the same sums can change a deep layer's gradient by its
    whole size. So its yardstick is how much it changes when the plain path's weights are `jittered`
    by a rounding error.
    """

    def sizes(tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([each.float().norm() for each in tensors])

    def errors(others: Sequence[Tensor]) -> Tensor:
        pairs = zip(others, plain, strict=True)
        return sizes((a[: len(b)] if b.dim() else a).float() - b for a, b in pairs)

    error, allowed = errors(replayed), _TOLERANCE * sizes(plain)
    if not (error <= allowed)[:outputs].all():
        return False
    if len(plain) == outputs:
        return True
    is_close = (error <= allowed + 3 * errors(jittered))[outputs:]
    growth = sizes(replayed[outputs:]).norm() / sizes(plain[outputs:]).norm()
    return bool(is_close.float().mean() > 0.9 and 0.5 < growth < 2)


def _rounding_error() -> float:
    """Return the relative rounding error of a product's inputs. TF32's is that of float16."""
    half = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.finfo(half or torch.float16).eps / 2


def _is_switched_on() -> bool:
    """Read the switch. By default graphs are on for one rank, and off for several."""
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        raise ConfigError(f"{SWITCH} is {value}. Set it to 0 or 1, or unset it.")
    return value == "1" if value else not _has_several_ranks()


def _has_several_ranks() -> bool:
    return distributed.is_initialized() and distributed.get_world_size() > 1


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
