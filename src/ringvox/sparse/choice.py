"""Chooses the back end for each device. On a GPU, `auto` first checks its choice against torch."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args

import torch
from torch import Tensor

from ringvox.devices import on_host
from ringvox.errors import ConfigError, WriteError
from ringvox.io.files import cache_folder, write_file
from ringvox.sparse.backends import NO_EPILOGUE, Convolve, Epilogue, torch_backend
from ringvox.sparse.kernel_map import KernelMap, find_around, pack

Backend = Literal["auto", "torch", "numba", "triton", "torchsparse"]

_GPU_BACKENDS: tuple[Backend, ...] = ("triton", "torchsparse")  # in order of preference
_HOW_TO_INSTALL = {
    "triton": "It comes with PyTorch's CUDA builds for Linux.",
    "torchsparse": "Build version 2.1 as in github.com/mit-han-lab/torchsparse#installation.",
}
_CHECK_CHANNELS = 128  # enough for Triton's largest tiles
_CHECK_SIDE = 48  # voxels along each edge of the cube that the check fills
_CHECK_POINTS = 200  # in the check of the nearest-neighbour search
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.1}  # TF32 passes

_requested: Backend = "auto"
_auto_choices: dict[torch.device, Backend] = {}


def use_backend(name: Backend) -> None:
    """Set the sparse back end for the whole process.

    On a CPU, `auto` is numba for float32 and torch for other dtypes. On a GPU, it is the first of
    triton and torchsparse whose results agree with torch's there, or else torch.
    """
    global _requested
    if name not in get_args(Backend):
        raise ConfigError(
            f"There is no back end {name}. Choose from {', '.join(get_args(Backend))}."
        )
    if name in _HOW_TO_INSTALL:
        try:
            load_convolution(name)
        # Without a GPU, importing torchsparse raises one of the last two.
        except (ImportError, AssertionError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"Cannot import {name} ({cause}). {_HOW_TO_INSTALL[name]}") from None
    _requested = name


def backend_for(tensor: Tensor) -> Backend:
    """Return the back end for a tensor's device and dtype, with `auto` resolved."""
    # No other back end has float64 kernels, or can be traced.
    if tensor.dtype == torch.float64 or torch.compiler.is_exporting():
        return "torch"
    if _requested == "numba" and tensor.is_cuda:
        raise ConfigError("The numba back end runs on a CPU only. Use `auto`.")
    needs_interpreter = _requested == "triton" and not tensor.is_cuda
    if needs_interpreter and not import_module("triton").knobs.runtime.interpret:
        raise ConfigError("The triton back end needs a CUDA GPU. Use `auto`.")
    if _requested != "auto":
        return _requested
    if tensor.is_cuda:
        if tensor.device not in _auto_choices:
            _auto_choices[tensor.device] = first_that_agrees(tensor.device)
        return _auto_choices[tensor.device]
    return "numba" if on_host(tensor) and tensor.dtype == torch.float32 else "torch"


def uses_triton(tensor: Tensor) -> bool:
    """Return whether Triton's kernels should process this tensor. None takes an empty one."""
    return backend_for(tensor) == "triton" and tensor.numel() > 0


def uses_numba(tensor: Tensor) -> bool:
    """Return whether numba's float32 loops should process this tensor."""
    return tensor.dtype == torch.float32 and backend_for(tensor) == "numba"


@cache
def load_convolution(name: Backend) -> Convolve:
    """Return a back end's convolution. Its library is imported only now, since it may be absent."""
    if name == "numba":
        from ringvox.sparse.numba_backend import KERNELS

        return KERNELS
    if name == "triton":
        from ringvox.sparse.backends.triton_backend.convolution import KERNELS

        return KERNELS
    if name == "torchsparse":
        from ringvox.sparse.backends.torchsparse_backend import convolve

        return convolve
    return torch_backend.KERNELS


def first_that_agrees(device: torch.device) -> Backend:
    """Return the first GPU back end that passes the check on `device`, or torch, and print why."""
    chosen: Backend = "torch"
    reasons = []
    for name in _GPU_BACKENDS:
        problem = _problem_with(name, device)
        reasons.append(f"{name} {problem or 'agrees with torch'}")
        if problem is None:
            chosen = name
            break
    print_on_rank_zero(f"Sparse back end: {chosen} ({'; '.join(reasons)}).")
    return chosen


def _problem_with(name: Backend, device: torch.device) -> str | None:
    """Say why a back end cannot be used, or return None. Only a pass is remembered on disk."""
    spec = find_spec(name)
    if spec is None:
        return "is not installed"
    record = _record_of_pass(spec.origin, device)
    if os.path.exists(record):  # noqa: PTH110  # Path.exists raises in an unreadable folder
        return None
    print_on_rank_zero(f"Checking {name} on {torch.cuda.get_device_name(device)}, once.")
    with _plain_autograd(device):
        check = _KernelCheck(device)
        try:
            if not check.passes(name):
                return "gave wrong results"
        except Exception as error:  # a compiler can raise anything
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            return f"failed: {cause[:200]}"
    with suppress(WriteError):  # a read-only home only means that the check runs again
        write_file(record, f"{name} agrees with torch.\n")
    return None


def _record_of_pass(library: str | None, device: torch.device) -> Path:
    """Return a cache path that is unique to this GPU model, C compiler, torch, library and code."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # Triton's
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    if library:
        sources.append(Path(library))
    facts = [torch.cuda.get_device_name(device), compiler, torch.__version__]
    facts += [f"{path} {path.stat().st_mtime}" for path in sources]
    return cache_folder() / "backends" / hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def print_on_rank_zero(line: str) -> None:
    """Print a note on how this machine computes, once for all the ranks."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(line, file=sys.stderr)


@contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    """Suspend the caller's inference mode, autocast and activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


class _KernelCheck:
    """Runs each of a back end's kernels on random voxels, and compares it with torch's in float32.

    The kernels are called directly, since the public functions would ask which back end to use.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)  # leaves the run's random state alone
        side, channels = _CHECK_SIDE, _CHECK_CHANNELS
        cells = (self._randn(2, side, side, side) > 1).nonzero()
        self.frame, self.coords = cells[:, 0], cells[:, 1:]
        self.periods = (0, side, 0)
        self.keys = pack(self.frame, self.coords, self.periods)
        self.features, self.residual, self.grad = self._randn(3, len(cells), channels)
        self.position = self.coords + self._randn(len(cells), 3)
        self.norm = self._randn(4, channels).abs() + 0.5  # bias, scale, mean and variance
        self.window = self._find_around(find_around, (3, 3, 3))
        self.corners = self._find_around(find_around, (2, 2, 2))
        centred = KernelMap(self.window, len(cells), centred=True)
        uncentred = KernelMap(self.corners, len(cells), centred=False)
        self.layers = [
            (self._randn(27, channels, channels) / 16, centred),
            (self._randn(27, channels), centred),  # depth-wise
            (self._randn(8, channels, channels) / 8, uncentred),
        ]

    def passes(self, name: Backend) -> bool:
        if not self._agrees(self._convolve, load_convolution(name), torch_backend.KERNELS):
            return False
        if name != "triton":  # the others only convolve
            return True
        from ringvox.sparse.backends.triton_backend import maps, neighbours, norm, sampling

        return (
            torch.equal(self._find_around(maps.find_around, (3, 3, 3)), self.window)
            and torch.equal(self._find_around(maps.find_around, (2, 2, 2)), self.corners)
            and self._agrees(self._normalise, norm, torch_backend)
            and self._agrees(
                self._interpolate, sampling.Interpolate.apply, torch_backend.interpolate
            )
            and self._finds_nearest(neighbours.nearest)
        )

    def _agrees(self, run: Callable[..., list[Tensor]], tested: object, reference: object) -> bool:
        """Compare `run(tested)`, in float32 and in half precision, with `run(reference)`."""
        expected = run(reference, torch.float32)
        half = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        return all(
            _close(actual, wanted, _TOLERANCES[dtype])
            for dtype in (torch.float32, half)
            for actual, wanted in zip(run(tested, dtype), expected, strict=True)
        )

    def _find_around(self, search: Callable[..., Tensor], kernel: tuple[int, ...]) -> Tensor:
        return search(self.keys, self.periods, self.frame, self.coords, kernel)

    def _convolve(self, convolve: Convolve, dtype: torch.dtype) -> list[Tensor]:
        """Return each layer's output, its two gradients, and its output with a fused epilogue."""
        features = self.features.to(dtype, copy=True).requires_grad_()
        grad = self.grad.to(dtype)
        results = []
        for weight, kernel_map in self.layers:
            output = convolve(features, weight.requires_grad_(), kernel_map, NO_EPILOGUE)
            results += [output, *torch.autograd.grad(output, (features, weight), grad)]
            with torch.no_grad():
                results.append(convolve(features, weight, kernel_map, self._epilogue(dtype)))
        return results

    def _normalise(self, steps: ModuleType, dtype: torch.dtype) -> list[Tensor]:
        """Return the output and the gradients of a training-mode batch norm, plain and padded."""
        rows, grad = self.features.to(dtype), self.grad.to(dtype)
        epilogue = self._epilogue(dtype)
        results = []
        for count in (None, self.keys.new_full((), len(rows) // 2, dtype=torch.int32)):
            sums = steps.moments(rows, epilogue.mean, count)
            output = steps.normalise_by(rows, sums, epilogue, 0.1, self.keys.new_zeros(()), count)
            backward = grad, rows, sums, epilogue, 1, count
            totals = steps.gradient_sums(*backward)
            results += [output, totals, *steps.input_gradients(*backward, totals)]
        return results

    def _interpolate(self, interpolate: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        features = self.features.to(dtype, copy=True).requires_grad_()
        samples = interpolate(features, self.corners, self.position, False)
        return [samples, *torch.autograd.grad(samples, features, self.grad)]

    def _finds_nearest(self, nearest: Callable[..., tuple[Tensor, Tensor]]) -> bool:
        points = torch.rand(_CHECK_POINTS, 4, generator=self.generator)
        points = points.to(self.device, torch.float64)
        order = torch.arange(len(points), device=self.device)
        no_limit = points.new_full((1,), torch.inf)
        squared, _ = nearest(points, torch.zeros_like(order), order, 10, no_limit)
        distances = torch.cdist(points[:, :3], points[:, :3]).sort().values[:, 1:11]
        return _close(squared, distances.square(), 1e-5)

    def _epilogue(self, dtype: torch.dtype) -> Epilogue:
        bias, scale, mean, variance = self.norm.clone()
        return Epilogue(bias, scale, mean, variance, 1e-5, self.residual.to(dtype), relu=True)

    def _randn(self, *shape: int) -> Tensor:
        """Draw float32 values that half precision holds exactly, so all dtypes get equal inputs."""
        return torch.randn(shape, generator=self.generator).bfloat16().float().to(self.device)


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
