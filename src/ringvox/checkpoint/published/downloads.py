"""Published models by name: downloaded from the publisher once, converted and cached."""

import os
import re
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from shutil import rmtree
from urllib.parse import urlsplit

import torch
from filelock import FileLock

from ringvox.checkpoint.published import import_checkpoint
from ringvox.errors import DataError
from ringvox.io.files import DISK_FULL, cache_folder, writing_to

_TIMEOUT = 30.0  # seconds for which the server may stay silent
_HUB = "https://huggingface.co"


@dataclass(frozen=True)
class PublishedModel:
    """A model that can be named in place of a checkpoint, and where its publisher keeps it."""

    publisher: str
    kind: str  # the network's name
    licence: str  # of its code
    dataset: str  # that it was trained on
    url: str
    sha256: str = ""  # the hash's first digits; if empty, Hugging Face is asked for the hash

    @property
    def credit(self) -> str:
        """A sentence that names the publisher and the licences of the code and data."""
        return (
            f"{self.publisher}'s {self.kind} ({self.licence}). It was trained on {self.dataset}, "
            "which is for non-commercial use (CC BY-NC-SA)."
        )


MODELS = {
    "minkunet34-semantickitti": PublishedModel(
        "mmdetection3d",
        "MinkUNet",
        "Apache-2.0",
        "SemanticKITTI",
        "https://download.openmmlab.com/mmdetection3d/v1.1.0_models/minkunet/minkunet34v2_w32_"
        "torchsparse_8xb2-amp-laser-polar-mix-3x_semantickitti_20230510_221853-b14a68b3.pth",
        "b14a68b3",
    ),
    "litept-nuscenes": PublishedModel(
        "prs-eth",
        "LitePT",
        "MIT",
        "nuScenes",
        f"{_HUB}/prs-eth/LitePT/resolve/main/nuscenes-semseg-litept-small-v1m1/model/model_best.pth",
    ),
}


def is_published(name: str | Path) -> bool:
    """Check whether `name` is a published model's name, and no file has that name."""
    return str(name) in MODELS and not Path(name).is_file()


def cached_model(name: str) -> Path:
    """Return the path of a published model's checkpoint, downloading it on first use."""
    path = cache_folder() / "models" / f"{name}.ckpt"
    if not path.is_file():
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.is_file():  # another process may have fetched it meanwhile
                    _fetch(name, path)
    return path


def _fetch(name: str, path: Path) -> None:
    """Download a published model, check its hash, and convert it to the checkpoint `path`."""
    model = MODELS[name]
    scratch = path.with_suffix(".download")
    file = scratch / "file.pth"
    url = _mirrored(model.url)
    print(f"{name} is {model.credit}\nDownloading {url}", file=sys.stderr)
    rmtree(scratch, ignore_errors=True)  # a killed process may have left one
    scratch.mkdir()
    try:
        with _explaining_failure(name, path):
            digest = model.sha256 or _hash_on_hub(url)
            if digest is None:
                print("The server gives no SHA-256 for it, so none is checked.", file=sys.stderr)
            torch.hub.download_url_to_file(url, str(file), digest)
            notes = import_checkpoint(
                file, scratch / path.name, benchmark_classes=True, kind=model.kind
            )
        (scratch / path.name).replace(path)
    finally:
        rmtree(scratch, ignore_errors=True)
    print(*notes[1:], f"It is kept as {path}", sep="\n", file=sys.stderr)


def _mirrored(url: str) -> str:
    """Replace a URL's host by RINGVOX_MIRROR, or Hugging Face's by HF_ENDPOINT, if one is set."""
    hub = os.environ.get("HF_ENDPOINT") if url.startswith(_HUB) else None
    mirror = os.environ.get("RINGVOX_MIRROR") or hub
    return mirror.rstrip("/") + urlsplit(url).path if mirror else url


def _hash_on_hub(url: str) -> str | None:
    """Ask Hugging Face for a file's SHA-256. Return None if the server gives none."""
    from huggingface_hub import get_hf_file_metadata

    try:
        etag = get_hf_file_metadata(url, token=False, timeout=_TIMEOUT).etag or ""
    except Exception as error:  # the type depends on huggingface_hub's version
        raise ConnectionError(error) from None
    return etag if re.fullmatch("[0-9a-f]{64}", etag) else None


@contextmanager
def _explaining_failure(name: str, path: Path) -> Iterator[None]:
    """Give downloads a timeout, and turn a failure into advice on fetching the file by hand."""
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT)  # torch.hub has no timeout of its own
    try:
        yield
    except (OSError, HTTPException, RuntimeError, DataError) as error:
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        cause = str(getattr(error, "reason", error)).strip().partition("\n")[0]
        if isinstance(error, RuntimeError):
            cause = "it arrived cut short, or without the published hash"
        if isinstance(error, DataError):
            cause = re.sub(r"^.*file\.pth", "what arrived", cause).partition(". ")[0]
        raise DataError(
            f"Cannot download {name} ({cause}). Try again; or fetch {MODELS[name].url} elsewhere, "
            f"and run: ringvox import FILE --out {shlex.quote(str(path))}"
        ) from None
    finally:
        socket.setdefaulttimeout(previous)
