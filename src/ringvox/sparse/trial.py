"""How `auto` chooses on a GPU: each back end runs a small network there, and the fastest that
agrees with `torch` wins. The verdict is kept for that GPU and those versions."""

import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ringvox.errors import WriteError
from ringvox.io.files import cache_folder, write_file
from ringvox.sparse import Backend, SparseTensor, VoxelSet, convolve, sample
from ringvox.sparse.choice import using_backend
from ringvox.sparse.norm import folded, normalise

_RIVALS: tuple[Backend, ...] = ("triton", "torchsparse")
_CHANNELS = 128  # which takes the largest tiles
_SIDE = 48  # of the cube that holds the voxels
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.1}  # TF32 passes


def fastest_that_agrees(device: torch.device) -> Backend:
    """It says which, and why."""
    names: list[Backend] = ["torch"]
    names += [name for name in _RIVALS if find_spec(name)]
    path = _verdict_file(device, names)
    try:
        outcomes = {name: json.loads(path.read_bytes())[name] for name in names}
    except (OSError, ValueError, LookupError, TypeError):
        _say(f"Checking the sparse back ends on {torch.cuda.get_device_name(device)}, once.")
        outcomes, lasting = _outcomes(device, names)
        with suppress(WriteError):  # a home that cannot be written only costs the check again
            if lasting:
                write_file(path, json.dumps(outcomes))
    seconds = {name: each for name, each in outcomes.items() if isinstance(each, float)}
    best = min(seconds, key=seconds.__getitem__)
    ratios = {name: f"took {each / seconds[best]:.1f}x as long" for name, each in seconds.items()}
    reasons = (f"{name} {each}" for name, each in (outcomes | ratios).items() if name != best)
    _say(f"Sparse back end: {best} ({'; '.join(reasons) or 'no other is installed'}).")
    return best


def _verdict_file(device: torch.device, names: list[Backend]) -> Path:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # Triton's
    facts = [torch.cuda.get_device_name(device), compiler, torch.__version__]
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources += [Path(spec.origin) for spec in map(find_spec, names) if spec and spec.origin]
    facts += [f"{path} {path.stat().st_mtime}" for path in sources]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return cache_folder() / "backends" / f"{digest[:16]}.json"


def _outcomes(
    device: torch.device, names: list[Backend]
) -> tuple[dict[Backend, float | str], bool]:
    """Each one's seconds, or what was wrong; and whether all passed, so that it may be kept."""
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    outcomes: dict[Backend, float | str] = {}
    expected, lasting = None, True
    # The first use may be anywhere, even in a recomputed forward pass.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        unhooked,
    ):
        jobs = {dtype: _job(device, dtype) for dtype in (torch.float32, half)}
        for name in names:
            try:
                with using_backend(name):
                    results = {dtype: job() for dtype, job in jobs.items()}
                    expected = expected or results[torch.float32]
                    checks = [_agree(results[d], expected, _TOLERANCES[d]) for d in results]
                    checks += [_finds_neighbours(device)] if name == "triton" else []
                    agrees = all(checks) or name == "torch"
                    outcomes[name] = (
                        _seconds(jobs[half], device) if agrees else "gave wrong results"
                    )
                lasting &= isinstance(outcomes[name], float)
            except Exception as error:  # a compiler can raise anything
                if name == "torch":
                    raise
                cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                outcomes[name], lasting = f"failed: {cause[:200]}", False
    return outcomes, lasting


def _job(device: torch.device, dtype: torch.dtype) -> Callable[[], list[Tensor]]:
    """One that uses each kind of kernel, forward and backward, and gives all that they made."""
    generator = torch.Generator().manual_seed(0)  # so that a run's own draws stay the same

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    cells = (draw(2, _SIDE, _SIDE, _SIDE) > 1).nonzero()
    features, position = draw(len(cells), _CHANNELS).to(dtype), cells[:, 1:] + draw(len(cells), 3)
    full, depthwise = draw(27, _CHANNELS, _CHANNELS) / 16, draw(27, _CHANNELS)
    strided = draw(8, _CHANNELS, _CHANNELS) / 8
    leaves = features, full, depthwise, strided
    for leaf in leaves:
        leaf.requires_grad_()

    def run() -> list[Tensor]:
        voxels, _ = VoxelSet.of(cells[:, 0], cells[:, 1:], (0, _SIDE, 0))
        norm, same = nn.BatchNorm1d(_CHANNELS, device=device), voxels.kernel_map((3, 3, 3))
        rows = normalise(norm, convolve(features, full, same), features, relu=True)
        x = SparseTensor(convolve(rows, depthwise, same), voxels)
        samples = sample(x.convolved(strided, (2, 2, 2), (2, 2, 2)), cells[:, 0], position / 2)
        gradients = torch.autograd.grad(samples, [*leaves, *norm.parameters()], features.float())
        with torch.no_grad():
            inferred = convolve(features, full, same, folded(norm, features, relu=True))
        return [samples, *gradients, inferred]

    return run


def _agree(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    return all(
        (a - b).norm() <= tolerance * b.norm() for a, b in zip(actual, expected, strict=True)
    )


def _finds_neighbours(device: torch.device) -> bool:
    from ringvox.sparse.fused.neighbours import nearest

    points = torch.rand(200, 4, generator=torch.Generator().manual_seed(0)).to(
        device, torch.float64
    )
    order, limit = torch.arange(200, device=device), points.new_full((1,), torch.inf)
    nearest_ten = torch.cdist(points[:, :3], points[:, :3]).sort().values[:, 1:11].square()
    return _agree([nearest(points, 0 * order, order, 10, limit)[0]], [nearest_ten], 1e-5)


def _seconds(job: Callable[[], object], device: torch.device) -> float:
    times, wait = [], partial(torch.cuda.synchronize, device)
    for _ in range(3):
        wait()
        start = time.perf_counter()
        job()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)


def _say(line: str) -> None:
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(line, file=sys.stderr)
