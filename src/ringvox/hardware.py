"""Whether torch can use this machine's GPU, and how to make the most of its memory."""

import ctypes
import os
import platform
import shutil
import subprocess
import warnings

import torch

from ringvox.errors import ConfigError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TURING = (7, 5)  # the oldest compute capability that torch's builds after CUDA 12.6 support
_LEGACY_BUILD = "pytorch.org's cu126 build (CUDA 12.6) of torch 2.14 or earlier"
_MATCHING_BUILD = (
    "the builds that pytorch.org gives for the CUDA version that `nvidia-smi` shows; or for a "
    f"V100 or older GPU, {_LEGACY_BUILD}"
)


def gpu_fault() -> str | None:
    """Why torch cannot use an NVIDIA GPU that is here, with the remedy. None if all is well."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    remedy = _MATCHING_BUILD
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            if _has_kernels_for(capability := torch.cuda.get_device_capability()):
                return None
            gpu, cause = torch.cuda.get_device_name(), "it has no kernels for that generation"
            if capability < _TURING:
                remedy = _LEGACY_BUILD
        elif gpu := _listed_gpu():
            needs = f"it needs a driver for CUDA {torch.version.cuda}"
            cause = needs if torch.version.cuda else "it is a build for the CPU"
        else:
            return None
    return (
        f"torch {torch.__version__} cannot use this machine's {gpu}: {cause}. Uninstall torch and "
        f"torchvision, and install {remedy}. To use the CPU, put CUDA_VISIBLE_DEVICES= before the "
        "command."
    )


def gpu_emulates_bf16() -> bool:
    """Whether the GPU is older than Ampere, as a T4, an RTX 20xx and a V100 are."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def require_usable_gpu() -> None:
    """If there is one. Training would otherwise go to the CPU unnoticed."""
    if fault := gpu_fault():
        raise ConfigError(fault)


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on any later one."""
    for name in torch.cuda.get_arch_list():
        kind, number = name.split("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _listed_gpu() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:  # a driver that has hung
        return "GPU"
    if "mismatch" in result.stdout:  # a driver that was updated without a restart
        return "GPU"
    return "" if result.returncode else result.stdout.partition("\n")[0].strip()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise every big tensor is paged in afresh."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
